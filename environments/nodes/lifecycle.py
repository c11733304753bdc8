"""The operations of staff on a node. Each commits the request, and tells the runtime before it returns."""

from contextlib import suppress
from datetime import timedelta

from django.db import transaction
from django.utils import timezone

from environments.nodes import reconciler
from environments.nodes.models import Node
from kimo.core.errors import Unavailable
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


def _apply_on_commit(node: Node) -> None:
    """After the commit, tell the runtime whether the node is closed, and queue a reconcile."""

    def apply() -> None:
        with suppress(Unavailable):  # The row stays due, so a reconcile will try again.
            reconciler.apply_to_runtime(node)
        enqueue_reconcile(Node.kind, node.name)

    transaction.on_commit(apply)
