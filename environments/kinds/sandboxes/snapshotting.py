"""What sessions do about their snapshots: take one, start from one, and discard a final one."""

from collections.abc import Sequence
from datetime import timedelta
from typing import Any

from django.db import transaction
from django.db.models import Q

from billing.tiers import get_tier
from environments.kinds.sandboxes import cleanup, deadlines, restarts
from environments.kinds.sandboxes.endings import end
from environments.kinds.sandboxes.models import Cause, Reason, Session
from environments.runtime import current
from environments.runtime.pod import Pod
from environments.snapshots import lifecycle as snapshots
from environments.snapshots.models import BEING_SAVED, Snapshot
from kimo.core.errors import Invalid, InvalidTransition, TryAgainSoon
from kimo.core.scheduling.controllers import enqueue_reconcile

MIN_RESTORE_BYTES_PER_S = 4 * 2**20  # This includes the waits for a transfer slot.
State, KeptFor = Snapshot.State, Snapshot.KeptFor


@transaction.atomic
def begin_snapshot(session: Session, actor: str, **settings: Any) -> bool:
    """Create a snapshot of the session, with the `id` in `settings`. Returns False after a lost race.

    A paused session stays paused, and a sleeping one's final snapshot is copied. Raises InvalidTransition if
    the session has no files, or is being captured already.
    """
    columns, snapshot_id = session.snapshot_columns | settings, settings["id"]
    if restarts.can_wake(session):
        final = Snapshot.objects.get(pk=session.final_snapshot_id)
        if final.state in BEING_SAVED:
            raise TryAgainSoon("The session's files are being saved.", session.pk)
        snapshots.add_hold(final, snapshot_id)
        columns |= {"origin": Snapshot.Origin.PARENT, "parent_id": final.pk, "format": final.format}
    elif session.state == Session.State.PAUSED:
        if session.is_being_captured:
            raise InvalidTransition(f"Cannot snapshot this session: {session.last_snapshot_id} is under way.")
        if not session.update_and_mark_due(has_paused_capture=True, last_snapshot_id=snapshot_id):
            return False
        session.enqueue_reconcile()
    elif not session.transition_to(
        Session.snapshot, reason=f"{snapshot_id} is being captured", actor=actor, snapshot_id=snapshot_id
    ):
        return False
    snapshots.create(session.template, reason="Asked for", actor=actor, **columns)
    return True


def apply_snapshot_progress(snapshot: Snapshot, actor: str) -> None:
    """Update the session of a snapshot that has just been captured or uploaded, or has failed.

    A session that was being captured goes on as before or ends, and an ended one is reconciled. Call it in
    the transaction of the snapshot's transition, so that no session is left in `snapshotting`.
    """
    rows = Session.objects.select_for_update(no_key=True).filter(pk=snapshot.source_id)
    for session in rows.filter(final_snapshot_id=snapshot.pk):
        session.update_and_mark_due()
        session.enqueue_reconcile()
        # A capture slot may have come free, and it would go to the last of these.
        for waiting_id in cleanup.list_capturable(session.organization_id)[cleanup.MAX_CAPTURES - 1 :]:
            enqueue_reconcile(Session.kind, waiting_id)
    for session in rows.filter(last_snapshot_id=snapshot.pk):
        if not session.is_being_captured:
            continue
        if snapshot.guest_failed:
            end(session, Cause(Reason.HOST_FAILURE, f"Its snapshot failed. {snapshot.reason}"), actor=actor)
            continue
        pending = session.pending_end
        reason, last_id = f"{snapshot.pk} has been captured", snapshot.pk
        if snapshot.state == State.ERROR:
            reason, last_id = f"{snapshot.pk} failed. {snapshot.reason}", snapshot.parent_id
        if session.state == Session.State.PAUSED:
            session.update_and_mark_due(has_paused_capture=False, last_snapshot_id=last_id)
            session.enqueue_reconcile()
        else:
            session.transition_to(
                Session.finish_capture, reason=reason, actor=actor, last_snapshot_id=last_id
            )
        if not (pending and pending[0] == Reason.POLICY_VIOLATION):
            deadlines.end_if_overdue(session, actor)
        if pending and session.started:
            end(session, Cause(Reason(pending[0]), pending[1]), actor=actor)


def discard_kept_files(session: Session, reason: str, actor: str) -> bool:
    """Remove an ended session's final snapshot, secrets and workspace, and return True.

    Returns False, and removes nothing, if the snapshot is another session's, or ready and kept for its owner.
    """
    final = Snapshot.objects.get(pk=session.final_snapshot_id)
    # A restart that never ran has an earlier session's snapshot. One kept for a name goes with the name.
    is_own = final.source_id == session.pk
    if final.kept_for == KeptFor.NAME:
        is_own = session.has_name and final.target_id == session.line_id
    if not is_own or (final.kept_for == KeptFor.OWNER and final.state == State.READY):
        return False
    discarded = {"discards_files": True, "sealed_secret_env": ""}
    session.retry_on_conflict(lambda: session.update_and_mark_due(**discarded))
    snapshots.discard(Q(pk=session.final_snapshot_id), reason=reason, actor=actor)
    session.refresh_from_db()
    session.enqueue_reconcile()
    return True


def restore_allowance(session: Session) -> timedelta:
    """Return the time that the session gets for restoring its snapshot, on top of the start deadline."""
    snapshot = snapshots.find(session.snapshot_id or session.template.starting_snapshot_id)
    size_bytes = snapshot.size_bytes if snapshot else None
    return timedelta(seconds=(size_bytes or 0) / MIN_RESTORE_BYTES_PER_S)


def thaw_for_capture(session: Session, pods: Sequence[Pod]) -> None:
    """Give frozen pods their CPU back, so the final snapshot can read them. Their processes stay stopped."""
    for pod in pods:
        if pod.frozen and not pod.ended_or_terminating:
            current.workloads().thaw(pod, get_tier(session.tier).cpu)
            snapshots.enqueue_reconcile(session.final_snapshot_id)


def hold_snapshot(snapshot: Snapshot, session: Session) -> None:
    """Keep the snapshot until the new session has started. Raises if it is unusable or too large for it."""
    snapshots.add_hold(snapshot, session.pk)
    if (size_bytes := snapshot.size_bytes or 0) > (session.disk_limit_bytes or size_bytes):
        size = f"{size_bytes / 2**20:.0f} MiB"
        raise Invalid.field("tier", f"The snapshot has {size} of files, which is more than this tier's disk.")
