"""Tests of session admission, input validation and permissions that need no pod."""

import time
from datetime import timedelta

import pytest
from django.utils import timezone

from environments.kinds.sandboxes.models import Session
from environments.runs import queue
from environments.runs.models import Run
from kimo.core.models import Counter
from kimo.core.scheduling import scheduler
from tests.support.api import expect, status_and_code
from tests.support.cost import insert_copies, measure_cost
from tests.support.waiting import run_concurrently


@pytest.fixture
def template(api):
    return api.create("templates", name="plain")["name"]


def used_slots():
    return set(Counter.objects.filter(name__startswith="sessions/").values_list("used", flat=True))


def test_concurrent_creates_get_exactly_the_quota_and_each_slot_is_freed_once(
    api, staff, organization, template
):
    path = f"organizations/{organization.pk}"
    assert status_and_code(api.patch(path, json={"max_sessions": 99})) == (403, "forbidden")
    assert expect(staff.patch(path, json={"max_sessions": 3}), 200)["max_sessions"] == 3
    answers = run_concurrently(*[lambda: api.post("sessions", json={"template": template})] * 12)
    assert sorted(answer.status_code for answer in answers) == [201] * 3 + [429] * 9
    assert (Session.objects.count(), used_slots()) == (3, {3})

    first = f"sessions/{Session.objects.first().pk}"
    endings = [
        lambda: api.delete(first),
        lambda: staff.post(f"{first}:terminate"),
        lambda: staff.post(f"{first}:kill"),
    ]
    assert sorted(answer.status_code for answer in run_concurrently(*endings * 2)) == [200] + [409] * 5
    assert used_slots() == {2}
    api.session(template=template)


def test_no_run_slips_in_as_its_session_ends(api, template, monkeypatch):
    session, load_slots = api.session(template=template), queue.load_slots
    monkeypatch.setattr(queue, "load_slots", lambda exec_target: time.sleep(0.3) or load_slots(exec_target))
    run, _ = run_concurrently(lambda: session.start("true"), lambda: time.sleep(0.15) or session.delete())
    assert session["state"] == "failed"
    assert isinstance(run, AssertionError) or run["state"] == "cancelled"


def test_a_project_has_a_quota_of_its_own(api, template):
    api.create("projects", name="small", max_sessions=0)
    refused = api.post("sessions", json={"template": template, "project": "small"})
    assert (*status_and_code(refused), "project's max_sessions is 0" in refused.text) == (
        429,
        "quota_exceeded",
        True,
    )
    assert used_slots() == set()


def test_a_session_that_has_not_started_can_be_ended(api, staff, organization, template):
    deleted, oldest, newest = (api.session(template=template) for _ in range(3))
    run = deleted.start("true")
    deleted.delete()
    assert (run["state"], run["reason"], run.states()) == (
        "cancelled",
        "session_ended",
        ["queued", "cancelled"],
    )
    staff.patch(f"organizations/{organization.pk}", json={"max_sessions": 1})
    assert oldest.ending() == ("provisioning", None)
    staff.post("projects/default:disable")
    assert [each.ending() for each in (deleted, newest, oldest)] == [
        ("failed", reason) for reason in ("client_delete", "quota_exceeded", "operator_terminated")
    ]
    assert (oldest.states(), used_slots()) == (["pending", "provisioning", "failed"], {0})
    assert status_and_code(api.post("sessions", json={"template": template})) == (403, "project_disabled")
    events = api.all("events", subject=newest.id)
    assert (events[0]["type"], events[0]["data"]["state_reason"]) == ("session.failed", "quota_exceeded")


def test_a_restart_inherits_all_but_secrets(api, template):
    api.create("projects", name="other")
    settings = {"tier": 2, "env": {"A": "1"}, "metadata": {"task": [7]}, "preemptible": True, "run_slots": 1}
    old = api.session(
        template=template, project="other", secret_env={"S": "hush"}, idle_timeout_s="2m", **settings
    )
    assert "hush" not in api.get(old.path).text + str(Session.objects.values().get())
    assert status_and_code(api.post("sessions", json={"restart_of": old.id})) == (
        409,
        "invalid_state_transition",
    )
    old.delete()
    api.create("templates", name=template, env={"NEWER": "1"})
    new = api.create("sessions", restart_of=old.id, idle_timeout_s=5)
    same = {name: old[name] for name in ("project", "template_digest")}
    assert new.items() >= (settings | same | {"restart_of": old.id, "idle_timeout_s": 5}).items()
    assert set(Session.objects.values_list("sealed_secret_env", flat=True)) == {""}


def test_bad_input_is_named(api, template):
    for body, field in [
        ({"template": "nope"}, "template"),
        ({"tier": 9}, "tier"),
        ({"idle_timeout_s": "soon"}, "idle_timeout_s"),
        ({"max_lifetime_s": "31d"}, "max_lifetime_s"),
        ({"volume_id": "vol-nope"}, "volume_id"),
        ({"restart_of": "ses-nope"}, "restart_of"),
        ({"env": {"VOLUME": "/"}}, "env"),
        ({"metadata": {"a": "x" * 20000}}, "metadata"),
        ({"run_slots": 0}, "run_slots"),
    ]:
        assert list(
            expect(api.post("sessions", json={"template": template, **body}), 400)["error"]["fields"]
        ) == [field]
    assert list(expect(api.post("sessions"), 400)["error"]["fields"]) == ["template"]
    session = api.session(template=template)
    for body, field in [
        ({"command": " "}, "command"),
        ({"command": []}, "command"),
        ({"timeout_ms": 0}, "timeout_ms"),
        ({"timeout_ms": "nan"}, "timeout_ms"),
        ({"timeout": 5}, "timeout"),
        ({"stdin": "x" * (2**20 + 1)}, "stdin"),
        ({"env": {"a b": ""}}, "env"),
    ]:
        answer = api.post(f"{session.path}/runs", json={"command": "true", **body})
        assert list(expect(answer, 400)["error"]["fields"]) == [field]
    assert "Did you mean command?" in api.post(f"{session.path}/runs", json={"cmd": "true"}).text
    timeouts = [
        session.start("true", timeout_ms=each)["timeout_ms"] for each in (1500, "1500", "1.5 S", "1500ms")
    ]
    assert timeouts == [1500] * 4


@pytest.mark.parametrize(
    "misspelt", ["sessions?stat=x", "environments?statuz=x", "templates?nam=x", "pods?ownr=x", "runs?wiat=1"]
)
def test_a_misspelt_filter_does_not_select_everything(api, misspelt):
    assert "Did you mean" in expect(api.get(misspelt), 400)["error"]["message"]


def test_other_organizations_see_nothing_and_only_staff_can_kill(api, other_org_api, template):
    session, volume = api.session(template=template), api.volume()
    run = session.start("true")
    for each in (session, run, volume):
        assert other_org_api.all(each.collection) == []
        assert (
            status_and_code(other_org_api.get(each.path))
            == status_and_code(other_org_api.delete(each.path))
            == (404, "not_found")
        )
    assert status_and_code(other_org_api.post(f"{session.path}/runs", json={"command": "true"})) == (
        404,
        "not_found",
    )
    other_org_api.create("templates", name="theirs")
    for foreign_reference in ({"volume_id": volume.id}, {"restart_of": session.id}):
        assert status_and_code(
            other_org_api.post("sessions", json={"template": "theirs", **foreign_reference})
        ) == (
            400,
            "invalid_request",
        )
    for path in (f"{session.path}:kill", f"{session.path}:terminate", "nodes/local:cordon"):
        assert status_and_code(api.post(path)) == (403, "forbidden")
    assert status_and_code(api.get("nodes")) == (403, "forbidden")


def test_a_repeated_request_makes_one_run(api, template):
    session, headers = api.session(template=template), {"Idempotency-Key": "once"}
    first, again = (
        api.post(f"{session.path}/runs", json={"command": "true"}, headers=headers) for _ in range(2)
    )
    assert (first.json()["id"], Run.objects.count()) == (again.json()["id"], 1)


def test_ended_sessions_and_runs_do_not_increase_the_rows_read(api, template):
    ended, live = api.session(template=template), api.session(template=template)
    run = ended.start("true")
    ended.delete()
    for model in (Session, Run):
        model.objects.update(due_at=None, created_at=timezone.now() - timedelta(days=1))

    def work():
        (
            scheduler.tick(),
            api.all("sessions", limit=5),
            api.all("sessions", live=True),
            api.all("runs", limit=5),
        )
        live.start("true"), api.all(f"{live.path}/runs")

    insert_copies(
        Session.objects.get(pk=ended.id), id="'ses-' || n", created_at="created_at - n * interval '1 s'"
    )
    insert_copies(Run.objects.get(pk=run.id), id="'run-' || n", created_at="created_at - n * interval '1 s'")
    assert measure_cost(work)[1] < 200
