"""The operations on a node. Those of staff commit the request, and tell the runtime before they return."""

from contextlib import suppress
from datetime import UTC, datetime, timedelta
from functools import partial

from django.db import transaction
from django.utils import timezone

from billing import rating
from environments.meter.wire import MeterReport
from environments.nodes import metering, reconciler
from environments.nodes.models import Node, find
from environments.runtime import current
from kimo.core.db.connections import translate_unique_violations
from kimo.core.errors import InvalidTransition, Unavailable
from kimo.core.scheduling.controllers import enqueue_reconcile

DEADLINE_S = 3600.0
NOTICE_S = 120.0


def cordon(node: Node, *, actor: str) -> None:
    node.transition_with_retry(Node.cordon, reason="Cordoned on request", actor=actor)
    _apply_on_commit(node)


def uncordon(node: Node, *, actor: str) -> None:
    node.transition_with_retry(Node.uncordon, reason="Uncordoned on request", actor=actor)
    _apply_on_commit(node)


def retire(node: Node, *, actor: str) -> None:
    node.transition_with_retry(Node.retire, reason="Retired on request", actor=actor)
    _apply_on_commit(node)


def readmit(node: Node, *, actor: str) -> None:
    """Bring a retired node back into use. It is provisioning until a reconcile has found it healthy.

    Raises InvalidTransition if it is not retired, its machine has left the cluster, or it has a newer row.
    """
    if node.state == Node.State.RETIRED:
        if find(node.name) != node:
            raise _already_back(node)
        if all(host.uid != node.uid for host in current.nodes().list(node.name)):
            raise InvalidTransition(
                f"{node} has left the cluster. Join the machine to it again, and Kimo adds it as a new node."
            )
    with translate_unique_violations({"node_name": _already_back(node)}):
        node.transition_with_retry(Node.readmit, reason="Readmitted on request", actor=actor)
    _apply_on_commit(node)


def _already_back(node: Node) -> InvalidTransition:
    return InvalidTransition(f"{node} has come back since, as a newer node of the same name. Use that one.")


def drain(node: Node, *, actor: str, deadline_s: float = DEADLINE_S, notice_s: float = NOTICE_S) -> None:
    """Close the node, and end its preemptible sessions after `notice_s` and all its work by `deadline_s`."""
    now = timezone.now()
    deadline = now + timedelta(seconds=deadline_s)
    times = {"deadline": deadline, "notice_until": min(now + timedelta(seconds=notice_s), deadline)}

    def attempt() -> bool:
        if node.state == Node.State.UNHEALTHY:  # It goes straight to maintenance, once it is empty.
            return node.update_if_current(**node.request_columns(closed=True, **times))
        reason = f"Drained on request, within {deadline_s:g} s"
        return node.transition_to(Node.drain, reason=reason, actor=actor, **times)

    node.retry_on_conflict(attempt)
    _apply_on_commit(node)


def record_meter_report(report: MeterReport) -> None:
    """Charge for the usage in a meter's report, and record that the meter was heard, or its problem.

    The report may come from a retired node. Everything is committed when this returns.
    """
    at = partial(datetime.fromtimestamp, tz=UTC)
    usage = [
        rating.ReportedUsage(each.subject, each.generation, at(each.since), at(each.until))
        for each in report.intervals
        if each.since < each.until
    ]
    rating.charge_reported_usage(report.node, usage)
    if report.last_poll_worked:
        metering.mark_heard(report.node)
    elif report.problem:
        metering.record_problem(report.node, report.problem)


def _apply_on_commit(node: Node) -> None:
    """After the commit, tell the runtime whether the node is closed, and queue a reconcile."""

    def apply() -> None:
        with suppress(Unavailable):  # The row stays due, so a reconcile will try again.
            reconciler.apply_to_runtime(node)
        enqueue_reconcile(Node.kind, node.name)

    transaction.on_commit(apply)
