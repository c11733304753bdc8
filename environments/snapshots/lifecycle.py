"""What can be done to a snapshot."""

from collections.abc import Iterable
from datetime import datetime
from typing import Any

from django.db import transaction
from django.db.models import Q
from django.utils import timezone

from environments.catalog.models import Template
from environments.controller import pod_actions
from environments.controller.helper_pods import HelperResult
from environments.runtime.pod import Pod
from environments.snapshots.models import ENDED_STATES, RECOVERY_PERIOD, Hold, Snapshot
from kimo.core.db import counters
from kimo.core.errors import InvalidTransition, QuotaExceeded
from kimo.core.scheduling import controllers
from kimo.core.scheduling.deadlines import due_soon

MAX_SNAPSHOTS = 10_000
State, KeptFor = Snapshot.State, Snapshot.KeptFor


def begin(template: Template, *, reason: str, actor: str, **columns: Any) -> Snapshot:
    """Create a snapshot of the workspace of `source_id`, and queue its capture."""
    snapshot = Snapshot(
        organization_id=template.organization_id, template=template, due_at=due_soon(), **columns
    )
    if snapshot.is_counted and not counters.increment(snapshot.counter, MAX_SNAPSHOTS):
        raise QuotaExceeded(f"An organization can have {MAX_SNAPSHOTS:,} snapshots. Delete one first.")
    snapshot.save_new(reason=reason, actor=actor)
    enqueue_reconcile(snapshot.pk)
    return snapshot


def find(snapshot_id: str) -> Snapshot | None:
    """Return the snapshot with that id, or None if the id is empty or unknown."""
    return Snapshot.objects.filter(pk=snapshot_id).first() if snapshot_id else None


def change(snapshot: Snapshot, **columns: str | datetime | None) -> None:
    """Change its name or its expiry. With a new expiry it is its owner's to keep, and to pay for."""
    if "expires_at" in columns:
        columns["kept_for"] = KeptFor.OWNER

    def attempt() -> bool:
        _refuse_if_a_templates(snapshot)
        if snapshot.state not in (State.CREATING, State.UPLOADING, State.READY) or snapshot.has_expired():
            raise InvalidTransition(f"This snapshot cannot be changed: it is {_condition(snapshot)}.")
        due = {}
        if (
            "expires_at" in columns and not snapshot.is_transitional
        ):  # A free one must first take over its charges.
            due["due_at"] = due_soon() if snapshot.is_free else columns["expires_at"]
        return snapshot.update_if_current(**columns, **due) if columns else True

    snapshot.retry_on_conflict(attempt)


def delete(snapshot: Snapshot, *, actor: str) -> None:
    def attempt() -> bool:
        _refuse_if_a_templates(snapshot)
        if snapshot.state != State.READY:
            why = "Nothing of it is stored" if snapshot.state in ENDED_STATES else "Only a ready one can"
            raise InvalidTransition(f"This snapshot cannot be deleted: it is {snapshot.state}. {why}.")
        return snapshot.transition_to(Snapshot.delete_data, reason="Deleted on request", actor=actor)

    snapshot.retry_on_conflict(attempt)
    enqueue_reconcile(snapshot.pk)


def call_off(snapshot_id: str, *, reason: str, actor: str) -> bool:
    """Returns whether it was being captured. Never with its session's row held: this takes that second."""
    with transaction.atomic():
        creating = Snapshot.objects.select_for_update(no_key=True).filter(
            pk=snapshot_id, state=State.CREATING
        )
        for snapshot in creating:
            enqueue_reconcile(snapshot_id)
            return snapshot.transition_to(Snapshot.fail, reason=reason, actor=actor, from_outside=True)
    return False


@transaction.atomic
def release(which: Q) -> None:
    """Stop keeping these snapshots for a name or a rollback. They are then free, and soon expire."""
    rows = Snapshot.objects.filter(which, kept_for__in=(KeptFor.NAME, KeptFor.ROLLBACK))
    for snapshot in rows.select_for_update(no_key=True).order_by("pk"):
        due = {"due_at": due_soon()} if snapshot.state == State.READY else {}
        snapshot.update_if_current(
            kept_for=KeptFor.RECOVERY, expires_at=timezone.now() + RECOVERY_PERIOD, **due
        )


@transaction.atomic
def keep_for_name(snapshot_id: str, line_id: str) -> None:
    """Keep a snapshot that would expire unasked, because the name of that line of sessions sleeps in it."""
    rows = Snapshot.objects.filter(pk=snapshot_id, state=State.READY, kept_for=KeptFor.RECOVERY)
    for snapshot in rows.select_for_update(no_key=True):
        snapshot.update_if_current(
            kept_for=KeptFor.NAME, target_id=line_id, expires_at=None, due_at=due_soon()
        )


@transaction.atomic
def discard(which: Q, *, reason: str, actor: str) -> None:
    """Delete these snapshots, whatever their state. Call it with no row of their sources held."""
    rows = Snapshot.objects.filter(which, state__in=(State.CREATING, State.UPLOADING, State.READY))
    for snapshot in rows.select_for_update(no_key=True).order_by("pk"):
        if snapshot.state == State.READY:
            snapshot.transition_to(Snapshot.delete_data, reason=reason, actor=actor)
        else:
            snapshot.transition_to(Snapshot.fail, reason=reason, actor=actor, from_outside=True)
        enqueue_reconcile(snapshot.pk)


def note_trouble(snapshot: Snapshot, cause: str) -> None:
    """Record why its helper pod does not run yet. If that lasts, the capture fails with this cause."""
    waiting = Snapshot.objects.filter(pk=snapshot.pk, state=State.CREATING)
    waiting.update(reason=cause.rstrip("."), troubled_since=snapshot.troubled_since or timezone.now())


def follow_helper(snapshot: Snapshot, helper: HelperResult, actor: str) -> None:
    """Queue the capture if the helper pod that it waits for runs, and fail it if that pod has failed."""
    if snapshot.state != State.CREATING:
        return
    if helper.is_blocked or (helper.failed and not helper.pod):
        note_trouble(snapshot, helper.reason)
    elif helper.failed:
        call_off(snapshot.pk, reason=f"Its helper pod failed. {helper.message}", actor=actor)
    elif helper.pod and helper.succeeded:  # It serves until it is deleted, so something has stopped it.
        pod_actions.delete_dead([helper.pod])
    elif helper.pod and helper.pod.is_running:
        enqueue_reconcile(snapshot.pk)


def check_usable(snapshot: Snapshot) -> None:
    """Raise InvalidTransition unless the snapshot is ready and has not expired."""
    if not snapshot.is_usable:
        raise InvalidTransition(
            f"The snapshot {snapshot.pk} is {_condition(snapshot)}. Only a ready one can be used."
        )


def hold(snapshot: Snapshot, holder_id: str) -> None:
    """In the transaction that makes the holder. A deletion comes before it, or waits until `let_go`."""
    check_usable(snapshot := Snapshot.objects.select_for_update(no_key=True).get(pk=snapshot.pk))
    Hold.objects.create(snapshot=snapshot, holder_id=holder_id)


def let_go(holder_id: str) -> None:
    Hold.objects.filter(holder_id=holder_id).delete()


def serve(pods: Iterable[Pod]) -> None:
    """For a reconciler, which looks again for as long as a pod is not ready."""
    for pod in pods:
        if pod.can_be_filled:
            controllers.enqueue_reconcile("restore", pod.ref.owner.id)


def enqueue_reconcile(snapshot_id: str) -> None:
    controllers.enqueue_reconcile(Snapshot.kind, snapshot_id)


def _condition(snapshot: Snapshot) -> str:
    return "past its expires_at" if snapshot.state == State.READY else snapshot.state


def _refuse_if_a_templates(snapshot: Snapshot) -> None:
    if snapshot.project_id is None:
        raise InvalidTransition(
            f"It is the starting snapshot of {snapshot.template}, and stays as long as that."
        )
