"""Tests of the environments API that need no pod."""

import json

import pytest

from environments.kinds.workspaces.models import Environment
from kimo.core import redis
from tests.support.api import expect, status_and_code

CONFLICT = (409, "invalid_state_transition")


def test_a_new_environment_is_starting_and_has_urls_timers_and_a_trace(api):
    ports = [
        {"name": "web", "port": 1},
        {"name": "ide", "port": 2},
        {"name": "db", "port": 3, "protocol": "tcp"},
    ]
    environment = api.environment({"ports": ports}, name="Ma Boutique", host="Shop", app_ttl_s="1h")
    body = api.read(environment.path)
    assert (body["status"], body["public"], body["url"]) == ("starting", False, "http://shop.localhost:8080")
    assert body["urls"] == {"web": body["url"], "ide": "http://ide--shop.localhost:8080"}
    assert 3590 < body["keep_alive"]["app_s"] <= 3600
    assert 890 < redis.client().ttl(f"kimo:timeout:{environment.id}") <= 900
    (first,) = environment.trace()
    assert (first["from"], first["to"], first["actor"]) == (None, "starting", f"key:{api.key_id}")


@pytest.mark.parametrize("name", ["日本語", "-_-", "a" * 100, "<b>'; drop --", "Équipe 1"])
def test_any_name_gets_a_usable_host(api, name):
    environment = api.environment(name=name)
    assert environment["name"] == name
    assert environment.patch(host=environment["host"])["url"].isascii()


def test_names_and_hosts_are_unique_until_deleted(api, other_org_api):
    first = api.environment(name="a", host="shop")
    for caller, body, field in [(api, {"name": "A"}, "name"), (other_org_api, {"host": "shop"}, "host")]:
        response = caller.post("environments", json={"template": caller.template()["name"], **body})
        assert expect(response, 400)["error"]["fields"].keys() == {field}
    first.delete()
    assert api.environment(name="a", host="shop").url == first.url


def test_secrets_are_write_only_and_encrypted(api):
    environment = api.environment(secret_env={"TOKEN": "hush-hush"})
    assert "hush-hush" not in json.dumps(
        [api.read(environment.path), *Environment.objects.values()], default=str
    )
    assert Environment.objects.get().secret_env == {"TOKEN": "hush-hush"}
    environment.delete()
    assert Environment.objects.get().secret_env is None


@pytest.mark.parametrize(
    ("state", "allowed"),
    [
        ("starting", {"suspend"}),
        ("active", {"suspend", "restart"}),
        ("suspended", {"wake"}),
        ("failed", {"retry"}),
        ("deleted", set()),
    ],
)
def test_invalid_transitions_return_409(api, state, allowed):
    environment = api.environment()
    for verb in ("wake", "suspend", "restart", "retry"):
        Environment.objects.update(state=state)
        response = api.post(f"{environment.path}:{verb}")
        assert response.status_code == 200 if verb in allowed else status_and_code(response) == CONFLICT


def test_nothing_changes_once_deleted(api):
    environment, _ = api.environment(), api.environment(name="b")
    assert environment.delete()["status"] == "deleted"
    assert (
        status_and_code(api.delete(environment.path))
        == status_and_code(api.patch(environment.path, json={"name": "x"}))
        == CONFLICT
    )
    for verb, body in {"ensure": {}, "login": {}, "keep-alive": {}, "publish": {"to": "b"}}.items():
        assert status_and_code(api.post(f"{environment.path}:{verb}", json=body)) == CONFLICT


def test_lists_are_filtered_and_hide_deleted_environments(api):
    api.create("projects", name="other")
    here, there, gone = api.environment(name="Here"), api.environment(project="other"), api.environment()
    there.do("suspend"), gone.delete()
    for query, expected in [
        ({}, [there, here]),
        ({"status": "Suspended"}, [there]),
        ({"status": "deleted"}, [gone]),
        ({"project": "default"}, [here]),
        ({"name": "here"}, [here]),
    ]:
        assert [each["id"] for each in api.all("environments", **query)] == [each.id for each in expected]


def test_state_filters_as_status_does(api):
    api.environment()
    assert [len(api.all("environments", state=state)) for state in ("starting", "suspended")] == [1, 0]


def test_keep_alive_extends_one_timer_and_reading_extends_none(api):
    environment = api.environment()
    for key in redis.client().keys("kimo:*timeout:*"):
        redis.client().expire(key, 100)
    assert max(environment["keep_alive"].values()) <= 100
    left = environment.do("keep-alive", kind="App")["keep_alive"]
    assert left["agent_s"] <= 100 < 890 < left["app_s"]


def test_a_lowered_ttl_applies_immediately(api):
    assert api.environment().patch(app_ttl_s=5)["keep_alive"]["app_s"] <= 5


@pytest.mark.parametrize("verb", ["ensure", "keep-alive"])
def test_ensure_and_keep_alive_wake_a_suspended_environment(api, verb):
    environment = api.environment()
    environment.do("suspend")
    assert api.post(f"{environment.path}:{verb}").status_code == {"ensure": 503, "keep-alive": 200}[verb]
    assert environment.states() == ["starting", "suspended", "starting"]


@pytest.mark.parametrize(("to", "status"), [("a", 400), ("nobody", 400), ("elsewhere", 400), ("b", 409)])
def test_publish_needs_a_sibling_and_a_workspace(api, to, status):
    api.create("projects", name="other")
    source, *_ = (
        api.environment(name="a"),
        api.environment(name="b"),
        api.environment(name="elsewhere", project="other"),
    )
    source.do("publish", status, to=to)


@pytest.mark.parametrize("ports", [[], [{"port": 5432, "protocol": "tcp"}]])
def test_an_environment_with_no_http_port_has_no_url(api, ports):
    environment = api.environment({"ports": ports})
    (event,) = api.all("events", subject=environment.id)
    assert (environment["url"], environment["urls"], event["data"]["url"]) == (None, {}, None)
