"""The rules that every state machine follows, and each machine's transitions."""

from datetime import UTC, datetime
from itertools import product

import pytest
from django.db import connection

from billing.models import Invoice
from billing.payments.models import Charge
from environments.catalog.models import Template
from environments.kinds.challenges.models import Instance
from environments.kinds.sandboxes.models import Session
from environments.kinds.workspaces.models import Environment, Update
from environments.nodes.models import Node
from environments.runs.models import Run
from environments.runtime.pod import Pod
from environments.runtime.spec import Owner, PodRef
from environments.snapshots.models import Snapshot
from environments.volumes.models import Volume
from kimo.core.errors import InvalidTransition
from kimo.core.models import Change
from projects.models import Project, project_is_not_halted
from projects.webhooks.models import Delivery, Webhook
from tests.support.waiting import run_concurrently

TRANSITIONS = {
    Environment: {
        ("suspended", "starting"),
        ("starting", "active"),
        ("starting", "failed"),
        ("starting", "suspended"),
        ("active", "starting"),
        ("active", "suspended"),
        ("failed", "starting"),
        ("starting", "deleted"),
        ("active", "deleted"),
        ("suspended", "deleted"),
        ("failed", "deleted"),
    },
    Instance: {
        ("Pending", "Creating"),
        ("Creating", "Running"),
        ("Running", "Unhealthy"),
        ("Unhealthy", "Running"),
        ("Running", "Expiring"),
        ("Unhealthy", "Expiring"),
        ("Expiring", "Running"),
        ("Expiring", "Expired"),
        *product(["Pending", "Creating", "Running", "Unhealthy", "Expiring"], ["Failed", "Deleted"]),
    },
    Session: {
        ("pending", "provisioning"),
        ("pending", "failed"),
        ("provisioning", "running"),
        ("provisioning", "failed"),
        ("running", "paused"),
        ("paused", "running"),
        ("paused", "stopping"),
        ("running", "snapshotting"),
        ("snapshotting", "running"),
        ("snapshotting", "failed"),
        ("running", "stopping"),
        ("running", "failed"),
        ("running", "expired"),
        ("stopping", "stopped"),
        ("stopping", "failed"),
    },
    Run: {
        ("queued", "running"),
        ("queued", "cancelled"),
        *product(["running"], ["succeeded", "failed", "timed_out", "cancelled"]),
    },
    Volume: {
        ("creating", "available"),
        ("creating", "error"),
        ("available", "attached"),
        ("attached", "available"),
        ("available", "deleting"),
        ("deleting", "deleted"),
        ("error", "deleted"),
    },
    Snapshot: {
        ("creating", "uploading"),
        ("creating", "error"),
        ("uploading", "ready"),
        ("uploading", "error"),
        ("ready", "deleting"),
        ("deleting", "deleted"),
    },
    Node: {
        *product(["provisioning"], ["ready", "retired"]),
        *product(["ready"], ["cordoned", "draining", "unhealthy"]),
        *product(["cordoned"], ["ready", "draining", "unhealthy"]),
        *product(["draining"], ["maintenance", "ready", "unhealthy"]),
        *product(["unhealthy"], ["ready", "cordoned", "maintenance", "retired"]),
        *product(["maintenance"], ["ready", "retired"]),
        ("retired", "provisioning"),
    },
    Webhook: {
        ("enabled", "disabled"),
        ("disabled", "enabled"),
        ("enabled", "deleted"),
        ("disabled", "deleted"),
    },
    Invoice: {
        ("draft", "finalized"),
        *product(["finalized"], ["paid", "past_due", "void"]),
        *product(["past_due"], ["paid", "written_off"]),
    },
    Charge: {("pending", "succeeded"), ("pending", "failed")},
    Delivery: {("pending", "succeeded"), ("pending", "failed")},
    Template: {("building", "ready"), ("building", "failed"), ("ready", "deprecated")},
    Project: {("enabled", "disabled"), ("disabled", "enabled")},
    Update: {("copying", "starting"), *product(["copying", "starting"], ["done", "failed"])},
}
POD = Pod(
    ref=PodRef(Owner("", "", "")), uid="", created_at=datetime.now(UTC), ip="127.0.0.1", ports={"web": 1}
)
BY = {"reason": "because", "actor": "test"}


@pytest.mark.parametrize("model", TRANSITIONS)
def test_only_the_listed_transitions_are_possible(model):
    for source, target in product(model.State.values, repeat=2):
        reachable = {
            transition.target for transition in model(state=source).get_available_state_transitions()
        }
        assert (target in reachable) == ((source, target) in TRANSITIONS[model]), (source, target)


@pytest.fixture
def row(api):
    return Environment.objects.get(pk=api.environment().id)


def test_a_transition_is_recorded_with_time_reason_and_actor(row):
    assert row.transition_to(Environment.suspend, **BY)
    change = row.trace.last()
    assert (change.source, change.target, change.reason, change.actor) == (
        "starting",
        "suspended",
        "because",
        "test",
    )
    assert change.at == Environment.objects.get().changed_at


def test_an_invalid_transition_is_rejected(row):
    with pytest.raises(InvalidTransition, match="Cannot retry this environment: it is starting"):
        row.transition_to(Environment.retry, **BY)


def test_of_simultaneous_writers_one_wins(row):
    def suspend(copy):
        try:
            return copy.transition_to(Environment.suspend, **BY)
        finally:
            connection.close()

    copies = [Environment.objects.get() for _ in range(8)]
    assert sorted(run_concurrently(*(lambda copy=copy: suspend(copy) for copy in copies))) == [False] * 7 + [
        True
    ]
    assert row.trace.filter(target="suspended").count() == 1


def test_a_stale_row_cannot_transition_after_its_state_changed_and_changed_back(row):
    stale = Environment.objects.get()
    row.transition_to(Environment.suspend, **BY)
    row.transition_to(Environment.wake, **BY)
    assert not stale.transition_to(Environment.activate, pod=POD, **BY)
    assert (stale.state, Environment.objects.get().state) == ("starting", "starting")


def test_a_failed_precondition_blocks_the_transition(row):
    row.project.transition_to(Project.disable, **BY)
    assert not row.transition_to(Environment.activate, project_is_not_halted(), pod=POD, **BY)


def test_a_transition_is_rolled_back_if_it_cannot_be_recorded(row, monkeypatch):
    monkeypatch.setattr(Change, "save", lambda *_, **__: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        row.transition_to(Environment.suspend, **BY)
    assert Environment.objects.get().state == "starting"


def test_save_cannot_write_a_state(row):
    with pytest.raises(TypeError, match="would overwrite the state"):
        row.save()
