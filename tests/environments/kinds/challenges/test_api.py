"""Tests of instance launches, limits, names, flags and expiry that need no pod."""

import threading
from datetime import UTC, datetime, timedelta

import pytest
from django.utils import timezone

from environments.catalog.models import Template
from environments.kinds.challenges import deadlines, lifecycle, reconciler
from environments.kinds.challenges.models import Instance, instances
from environments.runtime.pod import Pod
from kimo.core.db.connections import connection_scope
from kimo.core.models import Counter
from kimo.core.scheduling.controllers import registry
from projects.models import Project
from tests.support.api import expect, status_and_code
from tests.support.waiting import later, run_concurrently

QUOTA_EXCEEDED = (429, "quota_exceeded")


def mark_running(instance):
    row = instances().get(pk=instance.id)
    pod = Pod(ref=row.ref, uid="", created_at=timezone.now(), ready=True, ip="127.0.0.1", ports={"web": 1})
    assert row.transition_to(Instance.run, reason="test", actor="test", pod=pod)
    return instance


def apply_deadlines():
    registry["instance"].apply_deadlines("test")


def lifetime(instance):
    return (
        datetime.fromisoformat(instance["expires_at"]) - datetime.fromisoformat(instance["started_at"])
    ).total_seconds()


def launch(api, template, team, **body):
    return api.post("instances", json={"template": template, "team": team, **body})


def check_flag(api, template, team, flag, **body):
    return expect(
        api.post("/flags:check", json={"template": template, "team": team, "flag": flag, **body}), 200
    )


def test_twenty_launches_at_once_by_one_team_make_one_instance(api):
    api.template(name="a")
    answers = run_concurrently(*[lambda: launch(api, "a", "alpha")] * 20)
    assert sorted(answer.status_code for answer in answers) == [200] * 19 + [201]
    assert {answer.json()["id"] for answer in answers} == {each["id"] for each in api.all("instances")}
    assert [counter.used for counter in Counter.objects.exclude(pk__startswith="quota/")] == [1, 1]


def test_twenty_teams_at_once_get_no_more_than_max_instances(api):
    api.template(name="a", max_instances=5)
    answers = run_concurrently(*(lambda team=team: launch(api, "a", f"team {team}") for team in range(20)))
    assert sorted(answer.status_code for answer in answers) == [201] * 5 + [429] * 15
    assert len({each["flag"] for each in api.all("instances")}) == 5
    assert len(api.all("events", type="instance.pending")) == 5, "A rejected launch leaves no event"
    api.template(name="a", max_instances=5, env={"VERSION": "2"})
    assert status_and_code(launch(api, "a", "late")) == QUOTA_EXCEEDED
    api.delete(f"instances/{api.all('instances')[0]['id']}")
    expect(launch(api, "a", "late"), 201)


def test_a_teams_limit_holds_under_a_race_and_can_be_set_late(api):
    names = [api.template()["name"] for _ in range(10)]
    expect(launch(api, names.pop(), "alpha"), 201)
    expect(api.patch("projects/default", json={"max_instances_per_team": 3}), 200)
    answers = run_concurrently(*(lambda name=name: launch(api, name, "alpha") for name in names))
    assert sorted(answer.status_code for answer in answers) == [201] * 2 + [429] * 7
    expect(launch(api, names[0], "beta"), 201)


def test_concurrent_deletes_free_the_quota_slot_once(api):
    api.template(name="a")
    api.instance(template="a", team="beta")
    path = api.instance(template="a").path
    assert (
        sorted(answer.status_code for answer in run_concurrently(*[lambda: api.delete(path)] * 8))
        == [200] + [409] * 7
    )
    assert sorted(counter.used for counter in Counter.objects.exclude(pk__startswith="quota/")) == [0, 1, 1]


def test_template_and_team_pairs_with_the_same_slug_get_distinct_names(api):
    api.template(name="x"), api.template(name="x-a")
    pairs = [("x", "a-b"), ("x-a", "b"), ("x", "Équipe 1"), ("x", "équipe_1")]
    made = [api.instance(template=template, team=team) for template, team in pairs]
    names = [instance["name"] for instance in made]
    assert (len(set(names)), names[0], names[2]) == (4, "x-a-b", "x-equipe-1")
    assert [api.read(f"instances/{name}")["team"] for name in names] == [team for _, team in pairs]
    expect(api.patch(f"instances/{names[1]}/extend", json={"ttl": "2h"}), 200)
    expect(api.delete(f"instances/{names[0]}"), 200)
    assert [(each["phase"], each["ttl"]) for each in made] == [
        *(("Deleted", 1800), ("Creating", 7200), ("Creating", 1800), ("Creating", 1800))
    ]
    made[1].delete()
    again = [api.instance(template=template, team=team) for template, team in reversed(pairs[:2])]
    assert [instance["name"] for instance in again] == names[1::-1], (
        "A template and team always get the same name"
    )
    assert api.read("instances/X-A-B")["id"] == again[1].id


def test_a_team_name_is_stored_verbatim(api):
    api.template(name="a")
    teams = [
        "黑客",
        "🚩",
        "🏴",
        "alpha",
        "Alpha",
        "alpha ",
        "é",
        "e\u0301",
        "../a:b",
        "'; --",
        "<b>\n",
        "🚩" * 256,
    ]
    answers = run_concurrently(*(lambda team=team: launch(api, "a", team) for team in teams))
    made = [expect(answer, 201) for answer in answers]
    assert [api.read(f"instances/{each['name']}")["team"] for each in made] == teams
    assert [each["team"] for each in api.all("instances", team="alpha ")] == ["alpha "]
    assert [each["team"] for each in api.all("instances", name=made[0]["name"])] == teams[:1]
    assert "Did you mean team?" in expect(api.get("instances?teem=alpha"), 400)["error"]["message"]
    assert expect(launch(api, "a", 7), 201)["name"] == "a-7"
    for team, cause in [(" ", "blank"), ("x" * 257, "256 characters"), (None, "null")]:
        assert cause in expect(launch(api, "a", team), 400)["error"]["message"]


def test_a_name_is_looked_up_in_one_project_and_never_in_a_strangers(api, staff, other_org_api):
    api.template(name="a"), api.create("projects", name="finals")
    first, final = api.instance(template="a"), api.instance(template="a", project="finals")
    assert api.read("instances/a-alpha")["id"] == first.id
    assert api.read("instances/a-alpha", project="finals")["id"] == final.id
    finals = staff.with_new_key(project="finals")
    assert finals.read("instances/a-alpha")["id"] == final.id
    for key, path in [
        (finals, first.path),
        (other_org_api, first.path),
        (other_org_api, "instances/a-alpha"),
    ]:
        for response in (key.get(path), key.delete(path), key.patch(f"{path}/extend", json={"ttl": "1h"})):
            assert status_and_code(response) == (404, "not_found")
    assert other_org_api.all("instances") == []
    assert check_flag(finals, "a", "alpha", first["flag"]) == {"correct": False, "shared_from": None}


def test_flags_are_each_teams_own_and_outlive_their_instances(api):
    template = api.template(name="a", flag_prefix="ctf")
    api.template(name="b")
    old, theirs = api.instance(template="a"), api.instance(template="a", team="Beta")
    other = api.instance(template="b")
    old.delete(), api.post(f"templates/{template['id']}:deprecate")
    assert old["flag"].startswith("ctf{")
    assert check_flag(api, "A", "alpha", f" {old['flag']}\r\n") == {"correct": True, "shared_from": None}
    assert check_flag(api, "a", "alpha", theirs["flag"]) == {"correct": False, "shared_from": "Beta"}
    for wrong in (other["flag"], "ctf{guess}", ""):
        assert check_flag(api, "a", "alpha", wrong) == {"correct": False, "shared_from": None}
    expect(api.post("/flags:check", json={"template": "none", "team": "alpha", "flag": "x"}), 400)
    assert old["flag"] not in str([list(Instance.objects.values()), api.all("events")])


def test_extend_sets_the_total_from_the_start(api):
    instance = mark_running(api.instance({"ttl": "30m", "max_ttl": "4h"}))
    assert lifetime(instance) == 1800
    with later(600):
        assert lifetime(instance.extend("2h")) == lifetime(instance.extend("PT2H")) == 7200
    assert "total from the start" in instance.extend("1h", 400)["error"]["message"]
    assert "max_ttl" in instance.extend("5h", 400)["error"]["message"]
    assert "max_ttl" in launch(api, instance["template"], "b", ttl_override="5h").text
    instance.delete()
    instance.extend("3h", 409)


def test_an_instance_enters_expiring_can_be_extended_and_expires(api):
    instance = mark_running(api.instance(ttl_override=100))
    for seconds, phase in [(35, "Running"), (41, "Expiring")]:
        with later(seconds):
            apply_deadlines()
            assert instance["phase"] == phase
    with later(80):
        assert instance.extend(110)["phase"] == "Expiring"
        assert instance.extend(200)["phase"] == "Running"
    with later(201):
        instance.extend(300, 409)
        apply_deadlines()
    assert instance.states() == [
        "Pending",
        "Creating",
        "Running",
        "Expiring",
        "Running",
        "Expiring",
        "Expired",
    ]
    assert instance["endpoint"] is None


def test_a_launch_replaces_an_overdue_instance_before_the_tick(api):
    old = mark_running(api.instance(ttl_override=100))
    with later(101):
        assert api.instance(template=old["template"]).id != old.id
    assert old["phase"] == "Expired"


@pytest.mark.parametrize("first", ["extend", "expiry"])
def test_an_extension_in_the_instant_of_expiry_is_never_granted_and_lost(api, first):
    instance = mark_running(api.instance(ttl_override=10))
    apply_deadlines()
    for_extend, for_expiry = instances().get(), instances().get()

    def expire():
        with later(11):
            deadlines.catch_up(for_expiry, "test")

    if first == "extend":
        lifecycle.extend(
            for_extend, 30, actor="test"
        )  # The extension is so short that the phase stays the same.
        expire()
        assert (instance["phase"], lifetime(instance)) == ("Expiring", 30)
    else:
        expire()
        with pytest.raises(lifecycle.InvalidTransition):
            lifecycle.extend(for_extend, 30, actor="test")
        assert (instance["phase"], lifetime(instance)) == ("Expired", 10)


def test_an_extension_that_races_expiry_is_either_applied_or_rejected(api):
    api.template(name="a", ttl=2)
    running_instances = [mark_running(api.instance(template="a", team=str(team))) for team in range(8)]
    ends = [datetime.fromisoformat(each["expires_at"]) for each in running_instances]
    done = threading.Event()

    def extend(instance, at):
        threading.Event().wait((at - timezone.now()).total_seconds())
        return api.patch(f"{instance.path}/extend", json={"ttl": 50}).status_code

    def run_clock():
        while not done.is_set():
            connection_scope()(apply_deadlines)()

    ticking = threading.Thread(target=run_clock)
    ticking.start()
    calls = [
        (each, end - timedelta(milliseconds=2 ** (n + 2)))
        for n, (each, end) in enumerate(zip(running_instances, ends, strict=True))
    ]
    statuses = run_concurrently(*(lambda call=call: extend(*call) for call in calls))
    done.set(), ticking.join(), apply_deadlines()
    assert {(status, each["phase"]) for status, each in zip(statuses, running_instances, strict=True)} <= {
        *((200, "Expiring"), (409, "Expired"))
    }


def test_a_closing_time_ends_instances_and_refuses_launches(api):
    api.template(name="a", ttl="1h")
    running, starting = mark_running(api.instance(template="a")), api.instance(template="a", team="slow")

    def close_in(seconds):
        moment = datetime.now(UTC) + timedelta(seconds=seconds)
        return expect(api.patch("projects/default", json={"closes_at": moment.isoformat()}), 200)["closes_at"]

    assert (close_in(30), "Expiring") == (running["expires_at"], running["phase"])
    assert (close_in(600), "Running") == (running.extend("2h")["expires_at"], running["phase"])
    with later(601):
        apply_deadlines(), reconciler.apply_project_policy(instances().get(pk=starting.id), "test")
        assert status_and_code(launch(api, "a", "late")) == (403, "project_closed")
    assert [(each["phase"], "closed" in each["reason"]) for each in (running, starting)] == [
        *(("Expired", True), ("Failed", True))
    ]
    api.patch("projects/default", json={"closes_at": None})
    assert lifetime(mark_running(api.instance(template="a"))) == 3600


@pytest.mark.parametrize(
    "spelling",
    [
        "2030-01-31T18:00:00Z",
        "2030-01-31 19:00 +01:00",
        " 2030-01-31t18:00z",
        "2030-01-31 18:00 UTC",
        1896112800,
    ],
)
def test_closes_at_accepts_several_formats(api, spelling):
    assert api.create("projects", name="a", closes_at=spelling)["closes_at"] == "2030-01-31T18:00:00Z"


@pytest.mark.parametrize(
    "spelling", ["tomorrow", "2030-13-01", "0001-01-01T00:00+10:00", "9999-12-31T23:59", [], True]
)
def test_an_invalid_closes_at_is_rejected(api, spelling):
    assert (
        "closes_at"
        in expect(api.post("projects", json={"name": "a", "closes_at": spelling}), 400)["error"]["fields"]
    )


def test_an_extension_is_rejected_once_the_project_has_closed(api):
    instance = mark_running(api.instance())
    Project.objects.update(closes_at=timezone.now())
    instance.extend("1h", 409)


def test_a_team_gets_its_live_instance_even_of_a_deprecated_template(api):
    template = api.template(name="a")
    instance = api.instance(template="a")
    api.post(f"templates/{template['id']}:deprecate")
    assert expect(launch(api, "a", "alpha"), 200)["id"] == instance.id
    assert "deprecated" in expect(launch(api, "a", "beta"), 400)["error"]["message"]


def test_disabling_a_project_fails_its_instances(api, staff):
    instance = mark_running(api.instance())
    staff.post("projects/default:disable")
    assert (instance["phase"], instance["reason"]) == ("Failed", "Its project was disabled")
    assert status_and_code(launch(api, instance["template"], "alpha")) == (403, "project_disabled")


@pytest.mark.parametrize(
    ("outcome", "phase"), [("ready", "Creating"), ("failed", "Failed"), ("building", "Failed")]
)
def test_an_instance_waits_for_a_template_that_is_building(api, outcome, phase):
    api.template(name="a")
    Template.objects.update(state="building")
    instance = api.instance(template="a")
    assert status_and_code(api.post("environments", json={"template": "a"})) == (
        409,
        "invalid_state_transition",
    )
    reconciler.apply_project_policy(instances().get(), "test")
    instance.do("restart", 409)
    Template.objects.update(state=outcome)
    with later(3601):
        reconciler.apply_project_policy(instances().get(), "test")
    assert instance.states() == ["Pending", phase]


def test_no_environment_can_take_an_instances_host(api):
    instance = mark_running(api.instance())
    host = instance.url.removeprefix("http://").partition(".")[0]
    body = {"template": instance["template"], "host": host}
    assert "kept for instances" in expect(api.post("environments", json=body), 400)["error"]["message"]


def test_an_instance_can_have_a_closing_time_of_its_own(api):
    ends_by = (datetime.now(UTC) + timedelta(minutes=10)).strftime("%Y-%m-%dT%H:%M:%SZ")
    instance = mark_running(api.instance(ends_by=ends_by))
    assert instance.extend("2h")["expires_at"] == ends_by
    late = launch(api, instance["template"], "late", ends_by="2020-01-01")
    assert expect(late, 400)["error"]["fields"] == {"ends_by": ["That time has passed."]}
