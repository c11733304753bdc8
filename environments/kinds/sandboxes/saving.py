"""A session's side of its snapshots."""

from collections.abc import Sequence
from datetime import timedelta

from django.db.models import Q

from billing.tiers import get_tier
from environments.kinds.sandboxes import clock, leftovers
from environments.kinds.sandboxes.endings import end
from environments.kinds.sandboxes.models import Cause, Reason, Session
from environments.runtime import current
from environments.runtime.pod import Pod
from environments.snapshots import lifecycle as snapshots
from environments.snapshots.models import Snapshot
from kimo.core.errors import Invalid
from kimo.core.scheduling.controllers import enqueue_reconcile
from kimo.core.scheduling.deadlines import due_soon

SLOWEST_RESTORE = 4 * 2**20  # Bytes a second, with its waits for a turn.
State, KeptFor = Snapshot.State, Snapshot.KeptFor


def follow(snapshot: Snapshot, actor: str) -> None:
    """In the transaction of its arrow, so that no session is left in `snapshotting`."""
    rows = Session.objects.select_for_update(no_key=True).filter(pk=snapshot.source_id)
    for session in rows.filter(final_snapshot_id=snapshot.pk):
        session.update_if_current(due_at=due_soon())
        session.enqueue_reconcile()
        for waiting_id in leftovers.next_in_line(session.organization_id)[leftovers.MOST_HELPERS - 1 :]:
            enqueue_reconcile(Session.kind, waiting_id)
    for session in rows.filter(state=Session.State.SNAPSHOTTING, last_snapshot_id=snapshot.pk):
        if snapshot.guest_failed:
            end(session, Cause(Reason.HOST_FAILURE, f"Its snapshot failed. {snapshot.reason}"), actor=actor)
            continue
        is_lost, pending = snapshot.state == State.ERROR, session.pending_end
        reason = f"{snapshot.pk} failed. {snapshot.reason}" if is_lost else f"{snapshot.pk} has been captured"
        last_id = snapshot.parent_id if is_lost else snapshot.pk
        session.transition_to(Session.finish_capture, reason=reason, actor=actor, last_snapshot_id=last_id)
        if not (pending and pending[0] == Reason.POLICY_VIOLATION):
            clock.catch_up(session, actor)
        if pending and session.started:
            end(session, Cause(Reason(pending[0]), pending[1]), actor=actor)


def call_off(session: Session, actor: str) -> bool:
    """A hostile guest could drag a capture out. Returns whether there was one."""
    reason = "Staff killed its session"
    if was_capturing := snapshots.call_off(session.last_snapshot_id, reason=reason, actor=actor):
        session.refresh_from_db()
    return was_capturing


def discard(session: Session, reason: str, actor: str) -> bool:
    """Remove the kept files of an ended session. Returns False if its owner asked for their snapshot."""
    final = Snapshot.objects.get(pk=session.final_snapshot_id)
    # A restart that never ran has an earlier session's snapshot. That of a name goes only with the name.
    is_own = final.source_id == session.pk
    if final.kept_for == KeptFor.NAME:
        is_own = session.has_name and final.target_id == session.line_id
    if not is_own or (final.kept_for == KeptFor.OWNER and final.state == State.READY):
        return False
    session.retry_on_conflict(
        lambda: session.update_if_current(discards_files=True, sealed_secret_env="", due_at=due_soon())
    )
    snapshots.discard(Q(pk=session.final_snapshot_id), reason=reason, actor=actor)
    session.refresh_from_db()
    session.enqueue_reconcile()
    return True


def restore_allowance(session: Session) -> timedelta:
    """On top of the time that any start has."""
    if not (begins_as := session.snapshot_id or session.template.starting_snapshot_id):
        return timedelta()
    size_bytes = Snapshot.objects.filter(pk=begins_as).values_list("size_bytes", flat=True).first()
    return timedelta(seconds=(size_bytes or 0) / SLOWEST_RESTORE)


def make_way(session: Session, pods: Sequence[Pod]) -> None:
    """Thaw a paused pod that holds the workspace, for its final snapshot. Its processes stay stopped."""
    for pod in pods:
        if pod.frozen and not pod.gone:
            current.workloads().thaw(pod, get_tier(session.tier).cpu)
            snapshots.enqueue_reconcile(session.final_snapshot_id)


def begin_from(snapshot: Snapshot, session: Session) -> None:
    snapshots.hold(snapshot, session.pk)
    if (snapshot.size_bytes or 0) > session.room_bytes:
        size = f"{(snapshot.size_bytes or 0) / 2**20:.0f} MiB"
        raise Invalid.field("tier", f"The snapshot has {size} of files, which is more than this tier's disk.")
