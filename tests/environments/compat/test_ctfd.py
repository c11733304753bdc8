"""Tests of the CTFd plugin's protocol that need no pod."""

from datetime import UTC, datetime, timedelta

import pytest
from django.utils import timezone

from environments.compat.ctfd import api as views
from environments.compat.ctfd import lifecycle
from environments.kinds.challenges.models import Instance, instances
from tests.environments.kinds.challenges.test_api import apply_deadlines, lifetime, mark_running
from tests.support import api as support
from tests.support.api import expect
from tests.support.ctfd import Plugin, status_and_grpc_code
from tests.support.waiting import eventually, later, run_concurrently

INVALID, PRECONDITION, MISSING, DUPLICATE, STARTING = (400, 3), (400, 9), (404, 5), (409, 6), (504, 4)


@pytest.fixture
def plugin(api, monkeypatch):
    """Return a plugin client with challenge 1 added. No worker runs, so a launch does not wait."""
    monkeypatch.setattr(views, "START_TIMEOUT_S", 0)
    api.template(name="web", max_ttl="1h")
    plugin = Plugin(api.with_new_key(project="default", only="instances"))
    expect(plugin.add(1, "web", timeout="600s"), 200)
    return plugin


@pytest.fixture
def running(api, plugin):
    def launch(number, source):
        assert status_and_grpc_code(plugin.launch(number, source), "has not started yet") == STARTING
        return mark_running(support.Instance(api, api.all("instances")[0]))

    return launch


def seconds_between(shown, first, last):
    return (datetime.fromisoformat(shown[last]) - datetime.fromisoformat(shown[first])).total_seconds()


def in_seconds(count):
    return (datetime.now(UTC) + timedelta(seconds=count)).strftime("%Y-%m-%dT%H:%M:%S.000Z")


def test_a_ctfd_instance_is_an_ordinary_kimo_instance(api, plugin, running):
    assert plugin.get("instance", params={"sourceId": 7}).content == b""
    assert status_and_grpc_code(plugin.get("instance/1/7")) == MISSING
    instance, shared = running(1, 7), running(1, 0)
    assert (instance["name"], instance["team"], instance["ttl"]) == ("web-7", "7", 600)
    shown = plugin.instance(1, 7)
    assert shown == {
        "challengeId": "1",
        "sourceId": "7",
        "additional": {},
        "since": instance["started_at"],
        "lastRenew": instance["started_at"],
        "until": instance["expires_at"],
        "connectionInfo": instance["endpoint"],
        "flags": [instance["flag"]],
    }
    assert plugin.all("instance", sourceId=7) == [shown]
    assert plugin.all("challenge")[0]["instances"] == [shown, plugin.instance(1, 0)]
    assert status_and_grpc_code(plugin.launch(1, 7), "already exist") == DUPLICATE
    assert expect(plugin.delete("instance/1/7"), 200) == {}
    assert (instance["phase"], shared["phase"]) == ("Deleted", "Running")
    assert (
        status_and_grpc_code(plugin.get("instance/1/7"))
        == status_and_grpc_code(plugin.delete("instance/1/7"))
        == MISSING
    )
    assert running(1, 7)["flag"] != instance["flag"]
    assert expect(plugin.delete("challenge/1"), 200) == {}
    assert api.all("instances", live=True) == plugin.all("challenge") == []
    assert (
        status_and_grpc_code(plugin.get("challenge/1"))
        == status_and_grpc_code(plugin.launch(1, 7), "Import")
        == MISSING
    )


@pytest.mark.parametrize("succeeds", [True, False])
def test_a_launch_waits_for_the_start_or_says_why_it_failed(api, plugin, monkeypatch, succeeds):
    def settle():
        (starting,) = eventually(lambda: plugin.all("instance", sourceId=7))
        assert "T" in starting["since"]
        if succeeds:
            return mark_running(instances().get())
        return instances().get().transition_to(Instance.fail, reason="No image <b>x</b>", actor="test")

    monkeypatch.setattr(views, "START_TIMEOUT_S", 60)
    answer, settled = run_concurrently(lambda: plugin.launch(1, 7), settle)
    assert not isinstance(settled, Exception)
    if succeeds:
        assert expect(answer, 200)["connectionInfo"] == api.read("instances/web-7")["endpoint"]
    else:
        assert status_and_grpc_code(answer, "No image") == (500, 13)
        assert "<" not in answer.json()["message"]
        assert status_and_grpc_code(plugin.get("instance/1/7"), "No image") == MISSING


def test_launches_at_once_make_one_instance_for_each_challenge(api, plugin):
    expect(plugin.add(2, "web"), 200)
    answers = run_concurrently(*(lambda number=number: plugin.launch(number, 7) for number in [1, 2] * 4))
    assert sorted(map(status_and_grpc_code, answers)) == [DUPLICATE] * 6 + [STARTING] * 2
    assert len(api.all("instances")) == len({each["flags"][0] for each in plugin.all("instance")}) == 2


def test_two_challenges_can_share_a_scenario(plugin, running):
    expect(plugin.add(2, "web"), 200)
    first, second = running(1, 7), running(2, 7)
    assert (first["team"], second["team"]) == ("7", "7 (challenge 2)")
    assert plugin.instance(2, 7)["flags"] == [second["flag"]]
    plugin.delete("challenge/1")
    assert (first["phase"], second["phase"]) == ("Deleted", "Running")


def test_renewal_counts_from_now_up_to_max_ttl(plugin, running):
    instance = running(1, 7)
    for elapsed in range(500, 3000, 500):
        with later(elapsed):
            plugin.renew(1, 7)
            before = timezone.now()
            shown = expect(plugin.renew(1, 7), 200)
            assert before <= datetime.fromisoformat(shown["lastRenew"]) <= timezone.now()
        assert seconds_between(shown, "lastRenew", "until") == pytest.approx(600), "Renewals do not add up"
        assert instance["ttl"] == pytest.approx(seconds_between(shown, "since", "until"))
    with later(3050):
        assert seconds_between(expect(plugin.renew(1, 7), 200), "since", "until") == 3600
        assert status_and_grpc_code(plugin.renew(1, 7), "max_ttl") == PRECONDITION


def test_an_overdue_instance_is_gone_before_the_tick_expires_it(plugin, running):
    first = running(1, 7)
    with later(601):
        assert status_and_grpc_code(plugin.get("instance/1/7"), "time ran out") == MISSING
        assert plugin.all("instance") == plugin.all("challenge")[0]["instances"] == []
        assert status_and_grpc_code(plugin.renew(1, 7), "run out") == PRECONDITION
        assert running(1, 7).id != first.id
    with later(1300):
        apply_deadlines()
        assert expect(plugin.delete("instance/1/7"), 200) == {}, "Or CTFd would keep it in its cache"


@pytest.mark.parametrize("timeout", [None, "0s"])
def test_no_timeout_means_max_ttl(plugin, running, timeout):
    expect(plugin.add(2, "web", timeout=timeout), 200)
    assert lifetime(running(2, 7)) == 3600
    assert status_and_grpc_code(plugin.renew(2, 7), "no timeout") == PRECONDITION


def test_until_cuts_an_instance_short_and_refuses_launches(plugin, running):
    until = in_seconds(300)
    expect(plugin.change(1, until=until), 200)
    instance = running(1, 7)
    assert expect(plugin.renew(1, 7), 200)["until"] == instance["ends_by"] == until.replace(".000", "")
    expect(plugin.change(1, until=None), 200)
    assert lifetime(instance) >= 600
    expect(plugin.change(1, until=in_seconds(-5)), 200)
    assert instance["phase"] == "Expired"
    assert status_and_grpc_code(plugin.launch(1, 7), "ended at") == PRECONDITION


def test_a_changed_timeout_moves_live_instances_and_a_plain_save_does_not(plugin, running):
    instance = running(1, 7)
    for timeout, expected in [("900s", 900), (None, 3600), ("300s", 300)]:
        assert expect(plugin.change(1, timeout=timeout), 200)["timeout"] == timeout
        assert lifetime(instance) == expected
    instance.extend("30m")
    form = {"scenario": "web", "timeout": "300s", "until": None, "additional": {}, "min": 0, "max": 0}
    expect(plugin.change(1, **form, updateStrategy="recreate"), 200)
    expect(plugin.renew(1, 7), 200)
    assert (instance["phase"], lifetime(instance)) == ("Running", 1800)


def test_a_patch_changes_only_the_fields_in_update_mask(plugin):
    def patched(**body):
        return expect(plugin.patch("challenge/1", json=body), 200)["timeout"]

    assert patched(timeout="5s", updateMask="") == "600s"
    assert patched(updateMask="timeout") is None
    assert patched(timeout="5s") == "5s"
    assert (
        status_and_grpc_code(plugin.patch("challenge/1", json={"updateMask": "id"}), "updateMask") == INVALID
    )
    assert status_and_grpc_code(plugin.change(1, scenario=None), "scenario") == INVALID


@pytest.mark.parametrize(
    ("strategy", "phase"),
    [("update_in_place", "Running"), ("blue_green", "Running"), ("recreate", "Deleted")],
)
def test_a_changed_scenario_is_for_new_launches(api, plugin, running, strategy, phase):
    old = running(1, 7)
    api.template(name="other", ports=[{"name": "app", "port": 80}, {"name": "bot", "port": 81}])
    expect(plugin.change(1, scenario="other", updateStrategy=strategy), 200)
    assert old["phase"] == phase
    assert len(plugin.all("instance", sourceId=7)) == (phase == "Running")
    endpoints = running(1, 8)["endpoints"]
    assert plugin.instance(1, 8)["connectionInfo"] == f"app: {endpoints['app']} | bot: {endpoints['bot']}"


def test_invalid_challenge_fields_are_rejected_with_the_cause(api, plugin):
    for fields, words in [
        ({"scenario": "registry.example/web:1"}, "A scenario is the name of a template"),
        ({"timeout": "3601s"}, "max_ttl, 3600 s"),
        ({"timeout": "soon"}, "not a duration"),
        ({"until": "tomorrow"}, "until:"),
        ({"additional": {"level": 3}}, "template's env"),
        ({"min": 2}, '"pool_size": 2'),
        ({"min": 2, "max": 1}, "more than max"),
        ({"max": -1}, "max:"),
    ]:
        assert status_and_grpc_code(plugin.add(2, **{"scenario": "web", **fields}), words) == INVALID
        assert status_and_grpc_code(plugin.change(1, **fields), words) == INVALID
    assert [(each["id"], each["timeout"]) for each in plugin.all("challenge")] == [("1", "600s")]
    assert status_and_grpc_code(plugin.add(1, "web"), "already exist") == DUPLICATE
    api.template(name="warm", pool_size=2, pool_for="instances")
    assert expect(plugin.add(2, "warm", min=2, max=9), 200)["min"] == 2


def test_quotas_and_disabled_projects_apply_to_launches(api, staff, plugin, running):
    api.template(name="web", max_instances=1)
    running(1, 7)
    assert status_and_grpc_code(plugin.launch(1, 8), "as many live instances") == (429, 8)
    staff.post("projects/default:disable")
    assert status_and_grpc_code(plugin.launch(1, 8), "disabled") == (403, 7)


def test_a_key_works_in_its_project_or_in_default(api, plugin):
    api.create("projects", name="finals")
    assert Plugin(api).all("challenge") == plugin.all("challenge") != []
    finals = Plugin(api.with_new_key(project="finals"))
    assert finals.all("challenge") == []
    expect(finals.add(1, "web"), 200)
    finals.launch(1, 7)
    assert len(api.all("instances", project="finals")) == len(api.all("instances")) == 1
    for auth in [("ctfd", api.key), (api.key, ""), None]:  # None sends the bearer token.
        assert api.get(f"{api.origin}/ctfd//healthcheck", auth=auth).status_code == 200


def test_every_error_has_the_plugins_shape(api, plugin, monkeypatch):
    for header in ("", "Basic !", "Basic Y3RmZDp3cm9uZw==", "Bearer wrong"):
        answer = api.get(f"{api.origin}/ctfd/healthcheck", headers={"Authorization": header})
        assert status_and_grpc_code(answer, "API key") == (401, 16)
    assert status_and_grpc_code(plugin.post("nothing"), "no such route") == MISSING
    assert status_and_grpc_code(plugin.delete("challenge")) == (405, 12)
    assert status_and_grpc_code(plugin.post("instance", content="{"), "JSON") == INVALID
    assert status_and_grpc_code(plugin.launch(1, "a/b"), "sourceId") == INVALID
    monkeypatch.setattr(lifecycle, "find_challenge", None)
    assert status_and_grpc_code(plugin.get("challenge/1"), "Its log says why") == (500, 13)
