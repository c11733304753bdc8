"""What can be done to a snapshot."""

from collections.abc import Iterable
from datetime import datetime
from typing import Any

from django.db import transaction

from environments.catalog.models import Template
from environments.runtime.pod import Pod
from environments.snapshots import tasks
from environments.snapshots.models import ENDED_STATES, Hold, Snapshot
from kimo.core import counters
from kimo.core.deadlines import soon
from kimo.core.errors import InvalidTransition, QuotaExceeded
from kimo.core.tasks import enqueue

MAX_SNAPSHOTS = 10_000
State = Snapshot.State


def begin(template: Template, *, reason: str, actor: str, is_owed: bool = False, **columns: Any) -> Snapshot:
    """Of the pod of `source_id`, whose guest runs. One that `is_owed` is made even past the limit."""
    snapshot = Snapshot(organization_id=template.organization_id, template=template, due_at=soon(), **columns)
    if not counters.take(snapshot.counter, None if is_owed else MAX_SNAPSHOTS):
        raise QuotaExceeded(f"An organization can have {MAX_SNAPSHOTS:,} snapshots. Delete one first.")
    snapshot.begin(reason=reason, actor=actor)
    hurry(snapshot.pk)
    return snapshot


def change(snapshot: Snapshot, **columns: str | datetime | None) -> None:
    """Its name or its expiry."""

    def attempt() -> bool:
        _refuse_if_a_templates(snapshot)
        if snapshot.state not in (State.CREATING, State.UPLOADING, State.READY) or snapshot.has_expired():
            raise InvalidTransition(f"This snapshot cannot be changed: it is {_condition(snapshot)}.")
        due = {"due_at": columns["expires_at"]} if "expires_at" in columns and not snapshot.passing else {}
        return snapshot.amend(**columns, **due) if columns else True

    snapshot.insist(attempt)


def delete(snapshot: Snapshot, *, actor: str) -> None:
    def attempt() -> bool:
        _refuse_if_a_templates(snapshot)
        if snapshot.state != State.READY:
            why = "Nothing of it is stored" if snapshot.state in ENDED_STATES else "Only a ready one can"
            raise InvalidTransition(f"This snapshot cannot be deleted: it is {snapshot.state}. {why}.")
        return snapshot.move(Snapshot.delete_data, reason="Deleted on request", actor=actor)

    snapshot.insist(attempt)
    hurry(snapshot.pk)


def call_off(snapshot_id: str, *, reason: str, actor: str) -> bool:
    """Returns whether it was being captured. Never with its session's row held: this takes that second."""
    with transaction.atomic():
        creating = Snapshot.objects.select_for_update(no_key=True).filter(
            pk=snapshot_id, state=State.CREATING
        )
        for snapshot in creating:
            hurry(snapshot_id)
            return snapshot.move(Snapshot.fail, reason=reason, actor=actor, from_outside=True)
    return False


def hold(snapshot: Snapshot, holder_id: str) -> None:
    """In the transaction that makes the holder. A deletion comes before it, or waits until `let_go`."""
    snapshot = Snapshot.objects.select_for_update(no_key=True).get(pk=snapshot.pk)
    if snapshot.state != State.READY or snapshot.has_expired():
        raise InvalidTransition(
            f"The snapshot {snapshot.pk} is {_condition(snapshot)}. Only a ready one can be used."
        )
    Hold.objects.create(snapshot=snapshot, holder_id=holder_id)


def let_go(holder_id: str) -> None:
    Hold.objects.filter(holder_id=holder_id).delete()


def serve(pods: Iterable[Pod]) -> None:
    """For a reconciler, which looks again for as long as a pod is not ready."""
    for pod in pods:
        if pod.can_be_filled:
            enqueue(tasks.restore, pod.ref.owner.id)


def hurry(snapshot_id: str) -> None:
    enqueue(tasks.advance, snapshot_id)


def _condition(snapshot: Snapshot) -> str:
    return "past its expires_at" if snapshot.state == State.READY else snapshot.state


def _refuse_if_a_templates(snapshot: Snapshot) -> None:
    if snapshot.project_id is None:
        raise InvalidTransition(
            f"It is the starting snapshot of {snapshot.template}, and stays as long as that."
        )
