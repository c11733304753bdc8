import json

import pytest

from environments.catalog.models import Template
from tests.support.api import expect, status_and_code
from tests.support.cluster_tests import assume
from tests.support.needs import needs_containers
from tests.support.waiting import run_concurrently

WEB = [{"port": 80}]


def test_only_a_name_is_needed(api):
    template = api.create("templates", name="Plain")
    assert (template["name"], template["state"], template["tier"]) == ("plain", "ready", 1)
    trace = api.all(f"templates/{template['id']}/trace")
    assert [change["to"] for change in trace] == ["building", "ready"]
    assert "Skipped" in trace[1]["reason"]


@needs_containers
def test_a_template_has_no_notice_where_containers_run(api):
    assert api.create("templates", name="plain")["notice"] is None


def test_digests_are_stable():
    """Users pin digests, so the way in which a digest is computed can never change."""
    stored = {"format": 1, "image": "nginx", "ports": [{"name": "web", "port": 80}]}
    digest = Template(stored_definition=stored).definition.digest()
    assert digest == "sha256:d94a994b0e2130c677b2258823450b265f98c15a07dc9c56ec3536341bedca21"


def test_an_equivalent_definition_is_the_same_version(api):
    first = api.create("templates", name="a", command="run\r\nthis", ports=WEB)
    ports = [{"name": "WEB", "port": "80", "protocol": "HTTP"}]
    again = {
        "name": " A",
        "command": ["sh", "-c", "run\nthis"],
        "ports": ports,
        "tier": 1,
        "ttl": "30 min",
        "env": {},
    }
    assert expect(api.post("templates", json=again), 200) == first


def test_a_script_loses_its_bom_and_windows_line_endings(api):
    files = {"run": "\ufeff#!/bin/sh\r\ntrue\r\n", "notes.txt": "\ufeffa\r\n"}
    assert api.create("templates", name="a", files=files)["files"] == files | {"run": "#!/bin/sh\ntrue\n"}


def test_a_probes_period_is_a_duration_in_whole_seconds(api):
    assert api.template(readiness={"period_s": "1.5s"})["readiness"]["period_s"] == 2


def test_a_change_makes_a_version_and_the_old_one_can_be_pinned(api):
    old, new = (api.create("templates", name="a", env={"V": version}) for version in "12")
    assert api.read(f"templates/{old['id']}")["state"] == "deprecated"
    assert api.environment(template="a")["template_digest"] == new["digest"]
    assert api.environment(template=f"a@{old['digest']}")["template_digest"] == old["digest"]
    assert [each["id"] for each in api.all("templates", state="Ready")] == [new["id"]]


def test_a_deprecated_name_no_longer_resolves(api):
    path = f"templates/{api.create('templates', name='a')['id']}:deprecate"
    expect(api.post(path), 200)
    assert status_and_code(api.post(path)) == (409, "invalid_state_transition")
    assert "deprecated" in expect(api.post("environments", json={"template": "a"}), 400)["error"]["message"]


def test_a_name_resolves_to_its_ready_version(api, other_org_api):
    *_, new = (api.create("templates", name="a", env={"V": version}) for version in "12")
    assert status_and_code(other_org_api.get("templates/a")) == (404, "not_found")
    assert expect(api.post("templates/A:deprecate"), 200)["id"] == new["id"]


def test_concurrent_posts_leave_one_ready_version(api):
    answers = run_concurrently(
        *(lambda v=v: api.post("templates", json={"name": "a", "env": {"V": v}}) for v in "12345")
    )
    assert [answer.status_code for answer in answers] == [201] * 5
    assert len(api.all("templates", state="ready")) == 1


def test_a_registry_password_is_write_only_and_rotates_in_place(api):
    body = {"name": "a", "image": "registry.example/a"}
    first = api.create("templates", **body, registry_auth={"username": "u", "password": "first-password"})
    sealed = Template.objects.get().sealed_registry_auth
    again = api.post(
        "templates", json={**body, "registry_auth": {"username": "u", "password": "second-password"}}
    )
    assert expect(again, 200) == first
    assert Template.objects.get().sealed_registry_auth != sealed
    assert "-password" not in json.dumps([first, list(Template.objects.values())], default=str)


@pytest.mark.parametrize(
    ("definition", "cause"),
    [
        ({"name": "a b"}, "letters and digits"),
        ({"image": "a b"}, "no spaces"),
        ({"command": [""]}, "cannot be empty"),
        ({"command": {"a": 1}}, "command"),
        ({"files": {"../a": ""}}, "inside the workspace"),
        ({"files": {"/etc/a": ""}}, "inside the workspace"),
        ({"files": {"a": "", "a/b": ""}}, "both a file and a folder"),
        ({"files": {"a": "", "./a": ""}}, "given twice"),
        ({"files": {"a": "x" * 600_000}}, "512 KiB"),
        ({"env": {"A B": ""}}, "not a variable name"),
        ({"env": {"PORT": "1"}}, "set by Kimo"),
        ({"ports": [{"port": 0}]}, "ports.0.port"),
        ({"ports": [{"port": 1}, {"port": 1}]}, "same port"),
        ({"ports": [{"port": 1, "protocl": "tcp"}]}, "Did you mean protocol"),
        ({"readiness": {"path": "/"}}, "needs a port"),
        ({"ports": WEB, "readiness": {"port": "other"}}, "no port 'other'"),
        ({"tier": 99}, "no tier 99"),
        ({"egress": ["nowhere"]}, "egress"),
        ({"egress": {}}, "list of CIDRs"),
        ({"ttl": "2h", "max_ttl": "1h"}, "longer than max_ttl"),
        ({"registry_auth": {"username": "a", "password": "b"}}, "needs an `image`"),
        ({"ports": [{"port": 49983}]}, "reserved for Kimo's guest"),
        ({"pool_size": 201, "pool_for": "instances"}, "200"),
        ({"user": "root"}, "KIMO_ALLOWED_USERS"),
        ({"user": "www-data"}, "a user's number"),
        ({"capabilities": ["cap_sys_ptrace"]}, "SYS_PTRACE is not in the operator's"),
        ({"services": [{"name": "db"}]}, "needs an `image` or a `command`"),
        ({"services": [{"name": "db", "command": "x", "readiness": {}}]}, "give the service a `port`"),
        ({"ports": WEB, "services": [{"name": "web", "command": "x"}]}, "same name"),
        ({"ports": WEB, "services": [{"name": "db", "command": "x", "port": 80}]}, "same port"),
        ({"flag_file": "../flag"}, "inside the workspace"),
        ({"flag_file": "/workspace/"}, "a folder or is reserved"),
        ({"flag_file": "/proc/flag"}, "a folder or is reserved"),
        ({"flag_file": "/workspace/a/flag", "files": {"a": ""}}, "flag_file: 'a' cannot be both"),
        ({"flag_prefix": "ctf{"}, "Kimo adds the braces"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_definition_names_its_cause(api, settings, definition, cause):
    settings.RUNTIME = "kubernetes"
    assume(user_namespaces=False)  # Only then must the operator allow each user.
    assert cause in expect(api.post("templates", json={"name": "a", **definition}), 400)["error"]["message"]
