"""The operations on a snapshot."""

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
from kimo.core import crypto
from kimo.core.db import counters
from kimo.core.errors import InvalidTransition, QuotaExceeded
from kimo.core.scheduling import controllers
from kimo.core.scheduling.deadlines import due_soon
from projects import quotas

MAX_SNAPSHOTS = 10_000
State, KeptFor = Snapshot.State, Snapshot.KeptFor


def create(
    template: Template, *, reason: str, actor: str, env: dict[str, str] | None = None, **columns: Any
) -> Snapshot:
    """Create a snapshot of the workspace of `source_id`, and queue its capture. It keeps any `env`.

    Raises QuotaExceeded at a limit, but never for one that Kimo takes so that no files are lost.
    """
    columns |= {"organization_id": template.organization_id, "template": template, "due_at": due_soon()}
    snapshot = Snapshot(**columns)
    if env:
        snapshot.sealed_env = crypto.seal(env, snapshot.pk)
    if snapshot.counts_to_quota or snapshot.trigger == Snapshot.Trigger.PUBLISH:
        quotas.check(snapshot.organization_id, snapshot.project_id, quotas.STORAGE)
    if snapshot.counts_to_quota and not counters.increment(snapshot.quota_counter, MAX_SNAPSHOTS):
        raise QuotaExceeded(f"An organization can have {MAX_SNAPSHOTS:,} snapshots. Delete one first.")
    snapshot.save_new(reason=reason, actor=actor)
    enqueue_reconcile(snapshot.pk)
    return snapshot


def find(snapshot_id: str) -> Snapshot | None:
    """Return the snapshot with that id, or None if the id is empty or unknown."""
    return Snapshot.objects.filter(pk=snapshot_id).first() if snapshot_id else None


def change(snapshot: Snapshot, **columns: str | datetime | None) -> None:
    """Change the snapshot's name or expiry. With a new expiry it is kept for its owner, who pays for it."""
    if "expires_at" in columns:
        columns["kept_for"] = KeptFor.OWNER

    def attempt() -> bool:
        _check_not_starting_snapshot(snapshot)
        if snapshot.state not in (State.CREATING, State.UPLOADING, State.READY) or snapshot.has_expired():
            raise InvalidTransition(f"This snapshot cannot be changed: it is {_describe_unusable(snapshot)}.")
        due = {}
        if "expires_at" in columns and not snapshot.is_transitional:
            # A snapshot that was free is due at once, to take over the charges for its blocks.
            due["due_at"] = due_soon() if snapshot.is_free else columns["expires_at"]
        return snapshot.update_if_current(**columns, **due) if columns else True

    snapshot.retry_on_conflict(attempt)


def delete(snapshot: Snapshot, *, actor: str) -> None:
    """Begin to delete a ready snapshot. Raises InvalidTransition for any other, and for a template's."""

    def attempt() -> bool:
        _check_not_starting_snapshot(snapshot)
        if snapshot.state != State.READY:
            why = "Nothing of it is stored" if snapshot.state in ENDED_STATES else "Only a ready one can"
            raise InvalidTransition(f"This snapshot cannot be deleted: it is {snapshot.state}. {why}.")
        return snapshot.transition_to(Snapshot.delete_data, reason="Deleted on request", actor=actor)

    snapshot.retry_on_conflict(attempt)
    enqueue_reconcile(snapshot.pk)


@transaction.atomic
def cancel_capture(snapshot_id: str, *, reason: str, actor: str) -> bool:
    """Fail the snapshot if it is being captured, and return whether it was.

    The caller must not have its session's row locked: this locks the snapshot first and the session second.
    """
    for snapshot in _lock(Q(pk=snapshot_id, state=State.CREATING)):
        enqueue_reconcile(snapshot_id)
        return snapshot.transition_to(Snapshot.fail, reason=reason, actor=actor, revoke_lease=True)
    return False


@transaction.atomic
def stop_keeping(which: Q) -> None:
    """Stop keeping the matching snapshots for a name or a rollback. They become free, and get an expiry."""
    for snapshot in _lock(which & Q(kept_for__in=(KeptFor.NAME, KeptFor.ROLLBACK))):
        due = {"due_at": due_soon()} if snapshot.state == State.READY else {}
        expires_at = timezone.now() + RECOVERY_PERIOD
        snapshot.update_if_current(kept_for=KeptFor.RECOVERY, expires_at=expires_at, **due)


@transaction.atomic
def keep_for_name(snapshot_id: str, line_id: str) -> None:
    """Cancel the expiry of a ready recovery snapshot, because the named session `line_id` wakes from it."""
    for snapshot in _lock(Q(pk=snapshot_id, state=State.READY, kept_for=KeptFor.RECOVERY)):
        snapshot.update_if_current(
            kept_for=KeptFor.NAME, target_id=line_id, expires_at=None, due_at=due_soon()
        )


@transaction.atomic
def set_expiry_for_name(snapshot_id: str, expires_at: datetime | None) -> None:
    """Set when the snapshot expires, if a named session sleeps in it. With None, it never does."""
    for snapshot in _lock(Q(pk=snapshot_id, kept_for=KeptFor.NAME)):
        due = {"due_at": expires_at} if snapshot.state == State.READY else {}
        snapshot.update_if_current(expires_at=expires_at, **due)


def lock(snapshot_id: str) -> None:
    """Lock the snapshot's row, if there is one, until the transaction ends."""
    list(_lock(Q(pk=snapshot_id)))


@transaction.atomic
def discard(which: Q, *, reason: str, actor: str) -> None:
    """Delete the matching snapshots, or fail those not yet ready. Do not lock their sources' rows first."""
    for snapshot in _lock(which & Q(state__in=(State.CREATING, State.UPLOADING, State.READY))):
        if snapshot.state == State.READY:
            snapshot.transition_to(Snapshot.delete_data, reason=reason, actor=actor)
        else:
            snapshot.transition_to(Snapshot.fail, reason=reason, actor=actor, revoke_lease=True)
        enqueue_reconcile(snapshot.pk)


def record_helper_problem(snapshot: Snapshot, cause: str) -> None:
    """Record why the capture's helper pod does not run yet. If that lasts, it fails with this cause."""
    waiting = Snapshot.objects.filter(pk=snapshot.pk, state=State.CREATING)
    waiting.update(reason=cause.rstrip("."), troubled_since=snapshot.troubled_since or timezone.now())


def apply_helper_result(snapshot: Snapshot, helper: HelperResult, actor: str) -> None:
    """Queue the capture if the helper pod that it waits for runs, and fail it if that pod has failed."""
    if snapshot.state != State.CREATING:
        return
    if helper.is_blocked or (helper.failed and not helper.pod):
        record_helper_problem(snapshot, helper.reason)
    elif helper.failed:
        cancel_capture(snapshot.pk, reason=f"Its helper pod failed. {helper.message}", actor=actor)
    elif helper.pod and helper.succeeded:  # It serves until it is deleted, so something has stopped it.
        pod_actions.delete_dead([helper.pod])
    elif helper.pod and helper.pod.is_running:
        enqueue_reconcile(snapshot.pk)


def check_usable(snapshot: Snapshot) -> None:
    """Raise InvalidTransition unless the snapshot is ready and has not expired."""
    if not snapshot.is_usable:
        state = _describe_unusable(snapshot)
        raise InvalidTransition(f"The snapshot {snapshot.pk} is {state}. Only a ready one can be used.")


def add_hold(snapshot: Snapshot, holder_id: str) -> None:
    """Keep the snapshot's blocks until the holder has started. Raises InvalidTransition if it is unusable.

    Call it in the transaction that creates the holder. A later deletion waits until the hold is removed.
    """
    check_usable(Snapshot.objects.select_for_update(no_key=True).get(pk=snapshot.pk))
    Hold.objects.create(snapshot=snapshot, holder_id=holder_id)


def remove_hold(holder_id: str) -> None:
    """Remove the workload's hold, if it has one, so that the snapshot it started from can be deleted."""
    Hold.objects.filter(holder_id=holder_id).delete()


def enqueue_restores(pods: Iterable[Pod]) -> None:
    """Queue a transfer to each pod that waits for a snapshot. Call it on each reconcile until it is ready."""
    for pod in pods:
        if pod.can_receive_snapshot:
            controllers.enqueue_reconcile("restore", pod.ref.owner.id)


def enqueue_reconcile(snapshot_id: str) -> None:
    controllers.enqueue_reconcile(Snapshot.kind, snapshot_id)


def _lock(which: Q) -> Iterable[Snapshot]:
    """Return the matching snapshots, locked in the order of their ids as they are read."""
    return Snapshot.objects.filter(which).select_for_update(no_key=True).order_by("pk")


def _describe_unusable(snapshot: Snapshot) -> str:
    """Return a message's words for an unusable snapshot's state. A ready one can only have expired."""
    return "past its expires_at" if snapshot.state == State.READY else snapshot.state


def _check_not_starting_snapshot(snapshot: Snapshot) -> None:
    """Raise InvalidTransition if this is a template's starting snapshot, which nobody may change."""
    if snapshot.project_id is None:
        message = f"It is the starting snapshot of {snapshot.template}, and stays as long as that."
        raise InvalidTransition(message)
