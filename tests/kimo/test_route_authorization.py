"""Call every route in the URL resolver with keys that must get nothing from it.

A route with an object in its path is covered once `Tenant.request` can fill it in. Any other route must
be in `KEYLESS_ROUTES` or `CALLER_SCOPED_ROUTES`. Until then the test fails.
"""

import itertools
import re
from typing import NamedTuple

import pytest
from django.apps import apps
from django.db import connection
from django.urls import URLResolver, get_resolver, resolve
from django.utils.regex_helper import normalize

from environments.compat.e2b import control
from environments.compat.e2b.envd import PROCEDURES
from tests.support.needs import on_local
from tests.support.people import add_person
from tests.support.tenant import REFERENCES

# This maps each URL prefix under test to the headers that carry a key there.
AUTH_HEADERS = {
    "/api/v1/": lambda key: {"Authorization": f"Bearer {key}"},
    "/ctfd/": lambda key: {"Authorization": f"Bearer {key}"},
    "/e2b/": lambda key: {"X-API-Key": key, "X-Access-Token": key},
}
# Under this prefix, a header names the sandbox, and an access token replaces the key.
SANDBOX_PREFIX = "/e2b/sandbox/"
# Under this prefix, a volume's token replaces the key.
VOLUME_PREFIX = "/e2b/volumecontent/"
# These routes take no API key, so every caller gets the status given here.
KEYLESS_ROUTES = {
    "/api/v1/schema": 200,
    "/api/v1/docs": 200,
    "/api/v1/meter": 401,
    "/api/v1/meter/resources": 401,
    "/api/v1/stripe/webhook": 400,
    "/ctfd/": 404,
    "/e2b/uploads": 401,
    "/e2b/": 501,
    "/e2b/sandboxes/metrics": 501,
}
# These routes list or create the caller's own objects.
CALLER_SCOPED_ROUTES = {
    *(f"/api/v1/{name}" for name in ("me", "organizations", "members", "keys", "projects", "templates")),
    *(
        f"/api/v1/{name}"
        for name in ("environments", "instances", "sessions", "runs", "snapshots", "volumes")
    ),
    *(f"/api/v1/{name}" for name in ("nodes", "pods", "events", "webhooks", "contexts", "flags:check")),
    *(f"/api/v1/{name}" for name in ("usage", "invoices", "credits", "prices", "charges", "balance")),
    *(f"/api/v1/{name}" for name in ("launch-links", "sign-in-rules", "me:revoke", "runs:prune")),
    *("/api/v1/resources", "/api/v1/card", "/api/v1/card:save"),
    *("/e2b/v2/templates", "/e2b/templates/tags"),
    "/e2b/volumes",
    *("/ctfd/healthcheck", "/ctfd/api/v1/challenge", "/ctfd/api/v1/instance"),
    *("/e2b/sandboxes", "/e2b/v2/sandboxes", "/e2b/snapshots"),
}
SHARED_BY_ALL = {("GET", "/api/v1/prices/{id}")}
OPEN_TO_INSTANCE_KEYS = re.compile(
    r"/api/v1/(me|me:revoke|flags:check|instances(?!/\{id\}/(runs|contexts|files|terminals)).*)|/ctfd/.*"
)
ID = re.compile(r"\b(?!prc-)[a-z]{3}-[a-z0-9]{20}\b")


class Call(NamedTuple):
    method: str
    route: str
    path: str
    body: dict | bytes

    def send(self, api, key, more_headers=(), **query):
        headers = next(AUTH_HEADERS[prefix] for prefix in AUTH_HEADERS if self.route.startswith(prefix))(key)
        body = {"content" if isinstance(self.body, bytes) else "json": self.body}
        request = api.build_request(self.method, api.origin + self.path, params=query, **body)
        del request.headers["Authorization"]
        request.headers.update(headers if key else {}), request.headers.update(more_headers)
        return api.send(request)


def routes(resolver=None, prefix="/"):
    for each in (resolver or get_resolver()).url_patterns:
        route = prefix + re.sub(r"%\((\w+)\)s", r"{\1}", normalize(each.pattern.regex.pattern)[0][0])
        if isinstance(each, URLResolver):
            yield from routes(each, route)
        elif route.startswith(tuple(AUTH_HEADERS)):
            methods = getattr(each.callback, "actions", {"get": None}).keys() - {"head"}
            yield from ((method.upper(), route, each.callback) for method in sorted(methods))


def build_call(tenant, method, route, view):
    parts, body = tenant.request(method, route)
    path = route.format(**parts)
    assert resolve(path).func is view, "Or a 404 would prove nothing"
    return Call(method, route, path, body)


def references(schema, method, route):
    """Return the operation's query filters and body fields that can name an object."""
    operation = schema["paths"].get(route, {}).get(method.lower(), {})
    filters = {each["name"] for each in operation.get("parameters", [])}
    shape = re.search(r"schemas/(\w+)", str(operation.get("requestBody")))
    fields = schema["components"]["schemas"][shape[1]].get("properties", {}) if shape else {}
    return sorted(REFERENCES.keys() & filters), sorted(REFERENCES.keys() & fields)


def rows():
    tables = [model._meta.db_table for model in apps.get_models()]
    with connection.cursor() as cursor:
        cursor.execute(
            " UNION ALL ".join(
                f"SELECT '{name}' || (to_jsonb(t) - 'last_used_at')::text FROM {name} t" for name in tables
            )
        )
        return {row for (row,) in cursor.fetchall()}


@pytest.mark.slow
@on_local
def test_no_route_shows_or_changes_an_organization_for_an_outsider(tenant_of, staff, request, monkeypatch):
    monkeypatch.setattr(control, "WAIT_TIMEOUT_S", 0.1)  # No worker runs, so no sandbox would start.
    first, known = tenant_of(request.getfixturevalue("api")), list(routes())
    inside = [each for each in known if each[1].startswith(SANDBOX_PREFIX)]
    in_volume = [each for each in known if each[1].startswith(VOLUME_PREFIX)]
    known = [each for each in known if each not in inside + in_volume]
    assert {
        route for _, route, _ in known if "{" not in route
    } == CALLER_SCOPED_ROUTES | KEYLESS_ROUTES.keys()
    calls = [build_call(first, *each) for each in known]
    theirs = {name: first[collection] for name, collection in REFERENCES.items()}
    instance_key = first.api.with_new_key(project="default", only="instances")
    private = {*ID.findall(" ".join(rows())), first.api.read(f"instances/{first['instances']}")["flag"]}
    private -= {staff.read("me")["key"]}  # The staff key also appears in the second organization's traces.

    second, schema = tenant_of(request.getfixturevalue("other_org_api")), staff.read("schema")
    probes = []
    for each in known:
        filters, fields = references(schema, *each[:2])
        if filters or fields or each[1] in CALLER_SCOPED_ROUTES:
            own = build_call(second, *each)
            probes += [(own, {}), *((own, {name: theirs[name]}) for name in filters)]
            probes += [(own._replace(body=own.body | {name: theirs[name]}), {}) for name in fields]

    def first_tenant_rows():
        return {row for row in rows() if private & {*ID.findall(row)}}

    def status(call, key, **query):
        answer = call.send(second.api, key, **query)
        shown = {word for word in private if word in answer.text and word not in str((call, query))}
        assert not shown, (call, query)
        return answer.status_code

    tokens = [
        each.api.post(f"{staff.origin}/e2b/v2/sandboxes/{each['sessions']}/connect").json()["envdAccessToken"]
        for each in (first, second)
    ]
    before, sandbox = first_tenant_rows(), {"E2b-Sandbox-Id": first["sessions"]}
    for call in calls:
        if call.route in KEYLESS_ROUTES:
            assert status(call, None) == status(call, second.api.key) == KEYLESS_ROUTES[call.route], call
            continue
        assert status(call, None) == 401, call
        if not OPEN_TO_INSTANCE_KEYS.fullmatch(call.route):
            assert status(call, instance_key.key) == 403, call
        if "{" in call.route and call[:2] not in SHARED_BY_ALL:
            assert status(call, second.api.key) in (403, 404), call
        elif ID.search(str(call.body)):
            assert status(call, second.api.key) in (400, 403, 404), call
    for call, query in probes:
        is_refused = status(call, second.api.key, **query) in range(400, 500)
        assert is_refused or not private & {*ID.findall(str(call.body))}, call
    paths = {
        (method, route, route.format(procedure=procedure, name="default"))
        for (method, route, _), procedure in itertools.product(inside, PROCEDURES)
    }
    for each in sorted(paths):
        call = Call(*each, {"path": "notes"})
        for credential in (None, second.api.key, instance_key.key, tokens[1]):
            assert status(call, credential, more_headers=sandbox, path="notes") == 401, call
    own_token, other_token = (
        each.api.get(f"{staff.origin}/e2b/volumes/{each['volumes']}").json()["token"]
        for each in (first, second)
    )
    for method, route, _ in in_volume:
        call = Call(method, route, route.format(id=first["volumes"]), {})
        for credential in ("none", first.api.key, other_token, tokens[0]):
            bearer = {"Authorization": f"Bearer {credential}"}
            assert status(call, None, more_headers=bearer, path="notes") == 401, call
        answer = call.send(first.api, None, {"Authorization": f"Bearer {own_token}"}, path="..")
        assert answer.status_code == 400, "Or a 401 would prove nothing"
    health = Call("GET", SANDBOX_PREFIX, f"{SANDBOX_PREFIX}health", {})
    assert status(health, tokens[0], more_headers=sandbox) == 204, "Or a 401 would prove nothing"
    assert first_tenant_rows() == before
    assert first.api.get(f"sessions/{first['sessions']}/files/notes").content == b"private"


# These are the only routes that each role, when limited to another project, gets a success from.
OPEN_TO_USERS = {"GET /me", "GET /environments", "GET /runs", "GET /resources"}
OPEN_TO_LIMITED_MEMBERS = re.compile(
    r"GET /(me|organizations.*|projects|templates.*|prices.*|pods|events|usage|balance|launch-links)"
    r"|GET /(environments|instances|sessions|runs|snapshots|volumes|resources)"
    r"|POST /(environments|instances|sessions|volumes|launch-links|flags:check)"
)
ONLY_FOR_OWNERS = re.compile(
    r"\w+ /(members|keys|sign-in-rules|card|charges).*|(PATCH|DELETE) /organizations/\{id\}"
    r"|DELETE /projects/\{id\}|POST /\w+/\{id\}:undelete|POST /runs:prune"
)
ONLY_FOR_STAFF = re.compile(
    r"\w+ /nodes.*|POST /(organizations|sign-in-rules|prices|credits)|POST /(invoices|charges)/\{id\}:.*"
    r"|POST /projects/\{id\}:(enable|disable)"
)


@pytest.mark.slow
@on_local
def test_each_role_gets_from_each_route_only_what_it_may(tenant_of, api, staff, monkeypatch):
    monkeypatch.setattr(control, "WAIT_TIMEOUT_S", 0.1)
    tenant, lab = tenant_of(api), api.create("projects", name="lab")["id"]
    known = [
        each for each in routes() if not each[1].startswith(SANDBOX_PREFIX) and each[1] not in KEYLESS_ROUTES
    ]
    calls = {
        f"{method} {route.removeprefix('/api/v1')}": build_call(tenant, method, route, view)
        for method, route, view in known
        if not route.endswith("me:revoke")
    }
    workloads = {
        tenant[name] for name in ("environments", "sessions", "instances", "runs", "snapshots", "volumes")
    }

    def succeeding(person, names, hidden):
        answers = {name: calls[name].send(tenant.api, person.key) for name in names}
        for name, answer in answers.items():
            assert answer.status_code != 500, name
            assert not [each for each in hidden if each in answer.text and each not in str(calls[name])], name
        return {name for name, answer in answers.items() if answer.status_code < 300}

    assert succeeding(add_person(api, "user", "user"), calls, workloads) == OPEN_TO_USERS

    limited = succeeding(add_person(api, "limited", projects=[lab]), calls, workloads)
    native = {name for name in limited if "/e2b/" not in name and "/ctfd/" not in name}
    assert sorted(name for name in native if not OPEN_TO_LIMITED_MEMBERS.fullmatch(name)) == []
    assert not [name for name in limited - native if "{id}" in name]

    member, owner = add_person(api, "member"), add_person(api, "owner", "owner")
    for_staff, for_owners = ({*filter(each.fullmatch, calls)} for each in (ONLY_FOR_STAFF, ONLY_FOR_OWNERS))
    for person, forbidden in ((member, for_owners | for_staff), (owner, for_staff)):
        assert {
            name for name in forbidden if calls[name].send(tenant.api, person.key).status_code != 403
        } == set()
    reads = {
        name for name in calls if name.startswith("GET") and "/e2b/" not in name and "/ctfd/" not in name
    }
    assert succeeding(staff, reads, ()) - succeeding(owner, reads, ()) == reads & for_staff
    assert succeeding(owner, reads, ()) - succeeding(member, reads, ()) == reads & for_owners

    personal = tenant["environments"]
    api.patch(f"environments/{personal}", json={"owner": owner.email})
    about_it = {name for name, call in calls.items() if personal in call.path}
    assert (len(about_it) > 30, succeeding(member, about_it | reads, [personal]) & about_it) == (True, set())
