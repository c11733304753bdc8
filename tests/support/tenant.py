"""An organization with one real object of each kind, and a valid request for each route."""

import io
import tarfile
import time
from fnmatch import fnmatchcase

from django.conf import settings

from billing.models import Invoice
from billing.payments.models import Charge
from environments.compat.ctfd import lifecycle as ctfd
from environments.controller import guests
from kimo.core.db.ids import random_label
from projects.models import Project
from tests.support import api as support
from tests.support.api import expect
from tests.support.runtimes import row_of, run_billing
from tests.support.stripe import VALID_CARD

CLOSED_PORT_URL = "http://127.0.0.1:9/"
# This maps each field or filter that names an object to the object's collection.
REFERENCES = {
    **{name: f"{name}s" for name in ("organization", "project", "member", "template", "environment")},
    **{name: f"{name}s" for name in ("session", "instance", "invoice", "event", "webhook")},
    **dict.fromkeys(["session_id", "restart_of", "subject", "owner"], "sessions"),
    **dict.fromkeys(["snapshot_id", "parent_id"], "snapshots"),
    "environment_id": "environments",
    "volume_id": "volumes",
}
# This is the body that each route requires. `{collection}` stands for the id of the tenant's object.
BODIES = {
    "POST */charges": {"invoice": "{invoices}"},
    "POST */credits": {"organization": "{organizations}", "amount": "1", "reason": "A gift"},
    "POST */environments": {"template": "{templates}"},
    "POST */environments/{id}:publish": {"to": "{siblings}"},
    "POST */environments/{id}:deploy": {"template": "{templates}"},
    "POST */environments/{id}:restore": {"snapshot_id": "{snapshots}"},
    "POST */flags:check": {"template": "{templates}", "team": "alpha", "flag": "flag"},
    "POST */instances": {"template": "{templates}", "team": "alpha"},
    "PATCH */instances/{id}/extend": {"ttl": "1d"},
    "POST */launch-links": {"template": "{template_names}"},
    "POST */runs:prune": {"before": "2020-01-01"},
    "POST */sign-in-rules": {"group": "lab"},
    "POST *:write-off": {"reason": "Lost"},
    "POST */members": {"email": "someone@example.com"},
    "PATCH */members/{id}": {"role": "member"},
    "POST */organizations": {"name": "Another"},
    "POST */prices": {"meter": "volume_gib_month", "unit_price": "1"},
    "POST */projects": {"name": "Another"},
    "POST */sessions": {"template": "{templates}"},
    "POST */templates": {"name": "another"},
    "POST */webhooks": {"url": CLOSED_PORT_URL},
    "POST */webhooks/{id}:replay": {"since": 0},
    "POST */runs": {"command": ["true"]},
    "POST */terminals": {"command": ["cat"]},
    "POST *:resize": {"cols": 40, "rows": 10},
    "POST *:signal": {"signal": "SIGCONT"},
    "POST *:abandon": {"reason": "Lost"},
    "POST *:void": {"reason": "Wrong"},
    "POST /e2b/v2/sandboxes": {"templateID": "{snapshots}"},
    "POST /e2b/volumes": {"name": "another"},
    "POST *:set-egress": {"egress": False},
    "PUT /e2b/*/paused-retention": {"pausedRetentionSeconds": None},
    "POST /e2b/sandboxes": {"templateID": "{snapshots}"},
    "POST /e2b/*/timeout": {"timeout": 1},
    "POST /ctfd/*/challenge": {"id": "2", "scenario": "{templates}"},
    "POST /ctfd/*/instance": {"challengeId": "{challenges}", "sourceId": "7"},
}


class Tenant:
    """Holds one object of each collection. `tenant["sessions"]` returns an id, and creates on first use."""

    def __init__(self, api, staff, runtime, stripe):
        self.api, self.staff, self.runtime, self.stripe = api, staff, runtime, stripe
        self.ids, self.states = {}, {}

    def __getitem__(self, collection):
        if collection not in self.ids:
            self.ids[collection] = getattr(self, f"make_{collection.replace('-', '_')}")()
            self.states[collection] = self._state(collection)
        return self.ids[collection]

    def replace_if_used(self, collection):
        """Forget the collection's object if its state has changed, so that the next use creates another."""
        if collection in self.ids and self._state(collection) != self.states[collection]:
            del self.ids[collection]

    def request(self, method, route):
        """Return valid path parameters for the route, and a valid body as a dict or bytes."""
        collection = route.split("/")[3] if route.startswith("/api/") else None
        if route.startswith("/e2b/"):
            collection = "snapshots" if "/templates/" in route else "sessions"
        if "/builds/" in route:
            return dict(zip(("name", "id"), self["e2b_builds"], strict=True)), {}
        if route.startswith("/e2b/volume"):
            collection = "volumes"
        if collection == "card":
            self["card"]
        parts = {
            "id": lambda: self[collection],
            "path": lambda: self.file(collection),
            "terminal": lambda: self.terminal(collection),
            "number": lambda: self["challenges"],
            "source": lambda: "7",
            "name": lambda: self["e2b_builds"][0],
            "context": lambda: "default",
            "files_hash": lambda: "0" * 64,
        }
        path = {name: make() for name, make in parts.items() if f"{{{name}}}" in route}
        if method == "PUT" and not route.startswith("/e2b/sandboxes/"):
            return path, _archive()
        body = next((body for each, body in BODIES.items() if fnmatchcase(f"{method} {route}", each)), {})
        return path, {
            name: value.format_map(self) if isinstance(value, str) else value for name, value in body.items()
        }

    def file(self, collection):
        if collection == "volumes":
            volume = support.Volume(self.api, {"id": self["volumes"]})
            row_of(volume).request_file_server()
            self.runtime.reconcile_until(volume, lambda: guests.probe(row_of(volume).file_server))
        expect(self.api.put(f"{collection}/{self[collection]}/files/notes", content=b"private"), 200)
        return "notes"

    def terminal(self, collection):
        path = f"{collection}/{self[collection]}/terminals"
        living = [each for each in self.api.all(path) if each["exit_code"] is None]
        return (living[0] if living else self.api.create(path, command=["cat"]))["id"]

    def make_organizations(self):
        return self.api.read("me")["organization"]

    def make_projects(self):
        return self.api.create("projects", name=random_label(8))["id"]

    def make_members(self):
        return self.api.create("members", email=f"{random_label(8)}@example.com")["id"]

    def make_keys(self):
        return self.api.create("keys")["id"]

    def make_templates(self):
        return self.api.template()["id"]

    def make_e2b_builds(self):
        """Return the template name and the id of a build that waits for its steps."""
        build = self.api.post(f"{self.api.origin}/e2b/v3/templates", json={"name": random_label(8)}).json()
        return build["templateID"], build["buildID"]

    def make_template_names(self):
        return self.api.template()["name"]

    def make_environments(self):
        return self._with_guest(self.api.environment(name=random_label(8)), "active")

    def make_launch_links(self):
        return self.api.create("launch-links", template=self.api.template()["name"])["id"]

    def make_sign_in_rules(self):
        return self.staff.create("sign-in-rules", organization=self["organizations"], group="lab")["id"]

    def make_siblings(self):
        return self.api.environment(name=random_label(8))["name"]

    def make_sessions(self):
        return self._with_guest(self.api.session(template=self.api.template()["id"]), "running")

    def make_instances(self):
        return self._with_guest(self.api.instance(), "Running")

    def make_challenges(self):
        project, number = Project.objects.get(pk=self.api.read("projects/default")["id"]), random_label(8)
        ctfd.create_challenge(project, number=number, scenario=self["templates"], timeout=600)
        ctfd.start_launch(project, number, "7", actor="test")
        return number

    def make_runs(self):
        self.runtime.output(self._session(), "echo out; echo error >&2")
        return self.api.all("runs")[0]["id"]

    def make_snapshots(self):
        snapshot = self.runtime.snapshot(session := self._session())
        self.runtime.settle(session, "running")
        return snapshot.id

    def make_volumes(self):
        return self.runtime.settle(self.api.volume(), "available").id

    def make_nodes(self):
        return self.runtime.node(self.staff).id

    def make_webhooks(self):
        return self.api.create("webhooks", url=CLOSED_PORT_URL)["id"]

    def make_deliveries(self):
        return expect(self.api.post(f"webhooks/{self['webhooks']}:ping"), 200)["id"]

    def make_events(self):
        return self.api.all("events", subject=self["templates"])[0]["id"]

    def make_prices(self):
        starts_at = time.time() + 86400
        return self.staff.create("prices", meter="volume_gib_month", unit_price="1", starts_at=starts_at)[
            "id"
        ]

    def make_credits(self):
        return self.staff.create("credits", organization=self["organizations"], amount="0.01", reason="x")[
            "id"
        ]

    def make_invoices(self):
        """Return the id of a draft with one line, whose cost has more decimal places than a currency."""
        self.staff.create("prices", meter="tier1.session_s", unit_price="999.999999999999")
        seen = {
            "subject": self._session().id,
            "generation": 1,
            "since": time.time() - 60,
            "until": time.time(),
        }
        report = {"format": 1, "node": self.runtime.node_name, "can_see": True, "sightings": [seen]}
        meter = {"Authorization": f"Bearer {settings.METER_TOKEN}"}
        expect(self.api.post("meter", json=report, headers=meter), 200)
        run_billing()
        return support.Invoice.draft(self.api).id

    def make_card(self):
        entered = self.stripe.enter_card(expect(self.api.post("/card:save"), 200)["url"], VALID_CARD)
        expect(self.stripe.deliver(self.api, entered), 200)
        return VALID_CARD

    def make_charges(self):
        invoice = Invoice.objects.get(pk=self.make_invoices())
        expect(self.staff.post(f"invoices/{invoice.pk}:finalize"), 200)
        invoice.refresh_from_db()
        return (invoice.charges.first() or Charge(invoice=invoice).save_new(reason="Queued", actor="test")).pk

    def _session(self):
        self.replace_if_used("sessions")
        return support.Session(self.api, {"id": self["sessions"]})

    def _with_guest(self, target, state):
        self.runtime.output(self.runtime.settle(target, state), "true")
        return target.id

    def _state(self, collection):
        shown = self.staff.get(f"{collection}/{self.ids[collection]}").json()
        return [shown.get(field) for field in ("state", "status", "phase", "enabled", "revoked_at", "error")]


def _archive():
    with tarfile.open(fileobj=(content := io.BytesIO()), mode="w") as archive:
        archive.addfile(tarfile.TarInfo("empty"))
    return content.getvalue()
