"""An API client for tests, and a handle for each kind of resource."""

import csv
import io
from functools import cache
from pathlib import Path
from urllib.parse import quote

import httpx
from django.core.handlers.wsgi import WSGIHandler

from kimo.core.db.ids import random_label
from tests.support.waiting import eventually

APP = {
    "command": ["python3", "-S", "app.py"],
    "files": {"app.py": Path(__file__).with_name("app.py").read_text()},
    "ports": [{"name": "web", "port": 8000}],
}

# This shell command counts the processes that run `sleep 100`.
COUNT_SLEEP_PROCESSES = (
    r"for each in /proc/[0-9]*; do tr '\0' ' ' <$each/cmdline; echo; done | grep -x 'sleep 100 ' | wc -l"
)

# These httpx options skip proxies, and CA certificates, which take longer to load than a request takes.
LOOPBACK_OPTIONS = {"trust_env": False, "verify": False}

wsgi_handler = cache(WSGIHandler)


class Api(httpx.Client):
    def __init__(self, origin, key, transport=None):
        headers = {"Authorization": f"Bearer {key}"}
        super().__init__(
            base_url=f"{origin}/api/v1/", headers=headers, transport=transport, timeout=70, **LOOPBACK_OPTIONS
        )
        self.origin, self.key, self.custom_transport = origin, key, transport

    @classmethod
    def in_process(cls, key):
        return cls("http://localhost", key, httpx.WSGITransport(wsgi_handler()))

    def with_new_key(self, **body):
        key = self.create("keys", **body)
        api = Api(self.origin, key["secret"], self.custom_transport)
        api.key_id = key["id"]
        return api

    def create(self, collection, **body):
        return expect(self.post(collection, json=body), 201)

    def read(self, path, **query):
        return expect(self.get(path, params=query), 200)

    def all(self, path, **query):
        return self.read(path, **query)["results"]

    def template(self, **definition):
        """Create a template that runs the test app unless `definition` overrides it, and return its JSON."""
        return self.create("templates", **{"name": f"t{random_label(8)}", **APP, **definition})

    def version(self, **definition):
        """Create a template with no default app, and return its version, which may still be building."""
        return TemplateVersion(
            self, self.create("templates", **{"name": f"t{random_label(8)}", **definition})
        )

    def environment(self, definition=None, **body):
        if "template" not in body:
            body["template"] = self.template(**definition or {})["name"]
        return Environment(self, self.create("environments", **body))

    def instance(self, definition=None, *, team="alpha", **body):
        if "template" not in body:
            body["template"] = self.template(**definition or {})["name"]
        return Instance(self, self.create("instances", team=team, **body))

    def session(self, definition=None, **body):
        if not body.keys() & {"template", "restart_of", "snapshot_id"}:
            body["template"] = self.create("templates", name=f"t{random_label(8)}", **definition or {})[
                "name"
            ]
        return Session(self, self.create("sessions", **body))

    def volume(self, **body):
        return Volume(self, self.create("volumes", **body))


class Resource:
    """A handle on one API object. `resource["field"]` reads the field afresh from the API."""

    def __init__(self, api, body):
        self.api, self.id, self.path = api, body["id"], f"{self.collection}/{body['id']}"

    def __getitem__(self, field):
        return self.api.read(self.path)[field]

    def do(self, verb, status=200, **body):
        """POST to the object's `:verb` action, assert the status code, and return the JSON body."""
        return expect(self.api.post(f"{self.path}:{verb}", json=body), status)

    def patch(self, **body):
        return expect(self.api.patch(self.path, json=body), 200)

    def delete(self):
        return expect(self.api.delete(self.path), 200)

    def becomes(self, status, seconds=30):
        """Wait until the object has that status, and return self."""
        try:
            eventually(lambda: self[self.state_field] == status, seconds)
        except AssertionError:
            raise AssertionError(f"Not {status}: {self.api.read(self.path)}, after {self.trace()}") from None
        return self

    def trace(self):
        return self.api.all(f"{self.path}/trace")

    def states(self):
        return [change["to"] for change in self.trace()]

    def usage(self):
        return {each["meter"]: float(each["quantity"]) for each in self.api.all("usage", subject=self.id)}

    def pods(self, **query):
        return self.api.all("pods", owner=self.id, **query)


class ExecTarget(Resource):
    """A workload in which commands can run."""

    def start(self, command, **body):
        return Run(self.api, self.api.create(f"{self.path}/runs", command=command, **body))

    def run(self, command, **body):
        """Run a command and return the finished run. This needs a running stack."""
        return self.api.create(f"{self.path}/runs?wait=60", command=command, **body)

    def output(self, command, **body):
        """Run a command, assert that it succeeds, and return its stdout."""
        result = self.run(command, **body)
        assert result["state"] == "succeeded", result
        return result["stdout"]

    def file(self, path):
        return f"{self.path}/files/{quote(path)}"


class Session(ExecTarget):
    collection, state_field = "sessions", "state"

    @property
    def url(self):
        return next(iter(self["urls"].values()))

    def ending(self):
        """Return the session's state and the reason for it."""
        return self["state"], self["state_reason"]

    def snapshot(self, **body):
        return Snapshot(self.api, self.do("snapshot", 201, **body))


class Snapshot(Resource):
    collection, state_field = "snapshots", "state"


class TemplateVersion(Resource):
    collection, state_field = "templates", "state"

    def steps(self):
        return {step["name"]: step["state"] for step in self["steps"]}

    def log(self):
        return self.api.read(f"{self.path}/logs")["logs"]


class Invoice(Resource):
    collection, state_field = "invoices", "state"

    @classmethod
    def draft(cls, api, **query):
        return cls(api, api.all("invoices", state="draft", **query)[-1])

    def lines(self):
        return [
            (line["meter"], line["quantity"], line["unit_price"], line["amount"]) for line in self["lines"]
        ]

    def rows(self):
        response = self.api.get(f"{self.path}/csv")
        assert response.status_code == 200, response.text
        return list(csv.DictReader(io.StringIO(response.text)))


class Run(Resource):
    collection, state_field = "runs", "state"


class Volume(Resource):
    collection, state_field = "volumes", "state"


class Node(Resource):
    collection, state_field = "nodes", "state"

    @classmethod
    def named(cls, api, name):
        return cls(api, eventually(lambda: api.read(f"nodes/{name}")))


class Environment(ExecTarget):
    collection, state_field = "environments", "status"

    def __init__(self, api, body):
        super().__init__(api, body)
        self.url = body["url"]


class Instance(ExecTarget):
    collection, state_field = "instances", "phase"

    @property
    def url(self):
        return self["endpoint"]

    def extend(self, ttl, status=200):
        return expect(self.api.patch(f"{self.path}/extend", json={"ttl": ttl}), status)


def expect(response, status):
    """Assert the response's status code, and return its JSON body."""
    assert response.status_code == status, response.text
    return response.json()


def status_and_code(response):
    """Return an error response's HTTP status and Kimo's error code."""
    return response.status_code, response.json()["error"]["code"]
