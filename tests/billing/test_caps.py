import pytest

from environments.kinds.challenges.models import Instance
from environments.kinds.sandboxes.models import Session
from environments.kinds.workspaces.models import Environment
from kimo.core.models import Email
from projects import signals
from projects.models import Project, project_is_not_halted
from tests.billing.conftest import APRIL, BY, POD
from tests.support.api import expect, status_and_code
from tests.support.runtimes import row_of

CAPPED = (402, "spend_cap")


@pytest.fixture(params=["organization", "project"])
def owner(request, api, organization):
    """Set a spend cap of 1.00 on the organization or on its project, and return that owner's API path."""
    owner_id = organization.pk if request.param == "organization" else organization.projects.get().pk
    path = f"{request.param}s/{owner_id}"
    assert expect(api.patch(path, json={"spend_cap": " 1 "}), 200)["spend_cap"] == "1.00"
    assert api.patch(path, json={"spend_cap": ""}).status_code == 400
    return path


def spend_events(api):
    return [each["type"] for each in api.all("events") if ".spend" in each["type"]][::-1]


def test_a_warning_comes_first_then_all_work_stops_until_the_cap_is_raised(
    owner, billing, api, other_org_api
):
    api.create("members", email="owner@example.org", role="owner")
    noun = owner.partition("s/")[0]
    session, paused, starting, others = (
        billing.session(),
        billing.session(),
        api.session(),
        billing.session(other_org_api),
    )
    billing.transition(paused, Session.pause)
    environment, instance = api.environment(), api.instance()
    (
        row_of(environment).transition_to(Environment.activate, pod=POD, **BY),
        row_of(instance).transition_to(Instance.run, pod=POD, **BY),
    )

    billing.run_for(session, 79)
    assert spend_events(api) == []
    billing.run_for(session, 1), billing.run_for(session, 19)
    assert (spend_events(api), session["state"]) == ([f"{noun}.spend_warning"], "running")

    billing.run_for(session, 1)
    assert spend_events(api) == [f"{noun}.spend_warning", f"{noun}.spend_cap_reached"]
    assert [each.ending() for each in (session, paused, starting, others)] == [
        *(("stopping", "spend_cap"), ("stopping", "spend_cap"), ("failed", "spend_cap"), ("running", None))
    ]
    assert (environment["status"], instance["phase"]) == ("suspended", "Failed")
    assert all(f"Its {noun} has reached its spend_cap" in each["reason"] for each in (environment, instance))
    assert ["has reached" in each.subject for each in Email.objects.order_by("pk")] == [False, True]
    assert f"http://localhost:8080/admin/projects/{noun}/" in Email.objects.first().body
    template = {"template": session["template"]}
    for path, body in [
        *(("sessions", template), ("environments", template), ("instances", template | {"team": "b"})),
        *(("volumes", {}), (f"{environment.path}:wake", {}), (f"{environment.path}:ensure", {})),
    ]:
        assert status_and_code(api.post(path, json=body)) == CAPPED
    assert api.read("projects/default")["capped"]

    api.patch(owner, json={"spend_cap": 2})
    assert environment.do("wake")["status"] == "starting"
    billing.run_for(billing.session(), 100)
    assert len(spend_events(api)) == 4
    api.patch(owner, json={"spend_cap": None})
    assert api.session()["state"] == "provisioning"


def test_lowering_the_cap_stops_work_at_once_and_a_new_month_resets_the_spend(owner, billing, clock, api):
    session = billing.run_for(billing.session(), 50)

    api.patch(owner, json={"spend_cap": "0.5"})
    assert session.ending() == ("stopping", "spend_cap")

    clock.set(APRIL)
    assert billing.run_for(billing.session(), 10)["state"] == "running"
    api.patch(owner, json={"spend_cap": 0}), clock.wait(90 * 86400)
    assert status_and_code(api.post("volumes")) == CAPPED


def test_a_project_cap_spares_other_projects_and_an_organization_cap_covers_new_ones(
    billing, api, organization
):
    api.create("projects", name="lab", spend_cap="0.10")
    bystander = billing.session()
    assert (billing.run_for(billing.session(project="lab"), 10)["state"], bystander["state"]) == (
        "stopping",
        "running",
    )

    api.patch(f"organizations/{organization.pk}", json={"spend_cap": "0.10"})

    assert api.create("projects", name="loophole")["capped"]
    assert status_and_code(api.post("volumes", json={"project": "loophole"})) == CAPPED
    assert status_and_code(api.with_new_key(project="lab").patch("projects/lab", json={"spend_cap": 9})) == (
        403,
        "forbidden",
    )


def test_work_that_missed_the_halt_signal_is_stopped_by_the_next_report(owner, billing, monkeypatch):
    session = billing.session()
    with monkeypatch.context() as crash:
        crash.setattr(signals.project_halted, "send_robust", lambda *_, **__: None)
        assert billing.run_for(session, 100)["state"] == "running"

    assert billing.run_for(session, 2).ending() == ("stopping", "spend_cap")


def test_a_start_that_read_the_project_before_the_cap_cannot_finish(api, monkeypatch):
    stale = row_of(api.session())
    monkeypatch.setattr(signals.project_halted, "send_robust", lambda *_, **__: None)
    api.patch("projects/default", json={"spend_cap": 0})

    assert Project.objects.get().capped
    assert not stale.transition_to(Session.mark_running, project_is_not_halted(), pod=POD, guest=None, **BY)
