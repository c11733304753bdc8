"""Takes a snapshot from state to state. It runs in the porter. Any step can be cut off and begun again."""

from datetime import timedelta
from pathlib import Path

from django.db.models import Q
from django.utils import timezone

from environments.runtime.pod import Pod
from environments.snapshots import block_index, blocks, capture, sources
from environments.snapshots.models import Snapshot, Use
from kimo.core.errors import KimoError, Unavailable
from kimo.core.scheduling import deadlines
from kimo.core.scheduling.concurrency import ConcurrencyLimit
from kimo.core.storage import spool
from kimo.core.storage.objects import StorageError

ACTOR = "porter"
CAPTURE_DEADLINE = timedelta(minutes=15)
UPLOAD_DEADLINE = timedelta(hours=6)
# How long the guest may be silent, storage may fail, and a capture may be missing from the spool.
GUEST_TIMEOUT = timedelta(seconds=20)
STORAGE_TIMEOUT = timedelta(minutes=10)
SPOOL_TIMEOUT = timedelta(minutes=2)
# With this many uploads unfinished, an organization's next capture waits, so that it cannot fill the spool.
MAX_SPOOLED = 4
State, Origin = Snapshot.State, Snapshot.Origin

captures = ConcurrencyLimit(4, each=2)
uploads = ConcurrencyLimit(2, each=1)
removals = ConcurrencyLimit(2, each=1)


def reconcile(snapshot_id: str, actor: str) -> None:
    """Advance the snapshot, unless another porter has its lease."""
    snapshot = Snapshot.objects.filter(pk=snapshot_id).first()
    if snapshot and snapshot.take_lease():
        with snapshot.renewing_lease():
            _advance(snapshot)


def _advance(snapshot: Snapshot) -> None:
    """Capture, upload, expire or remove the snapshot, as its state calls for. The caller has its lease."""
    if snapshot.state == State.CREATING:
        _advance_capture(snapshot)
    if snapshot.state == State.UPLOADING:
        _advance_upload(snapshot)
    if snapshot.state not in (State.CREATING, State.UPLOADING):
        spool.remove(snapshot.pk)
    if snapshot.state == State.READY and snapshot.has_expired():
        unchanged = Q(expires_at=snapshot.expires_at)
        snapshot.transition_to(Snapshot.delete_data, unchanged, reason="It has expired", actor=ACTOR)
    elif snapshot.state == State.READY and snapshot.due_at != snapshot.expires_at:  # `kept_for` has changed.
        block_index.move_charges_from_free(snapshot)
        unchanged = Q(expires_at=snapshot.expires_at, kept_for=snapshot.kept_for)
        snapshot.update_if_current(unchanged, due_at=snapshot.expires_at)
    if snapshot.state in (State.DELETING, State.ERROR) and snapshot.due_at and not snapshot.holds.exists():
        with removals.acquire(snapshot.organization_id):
            _remove_blocks(snapshot)


def _advance_capture(snapshot: Snapshot) -> None:
    """Capture the snapshot if its source and a slot are ready. Fail it if it is late or its pod is gone."""
    # Stored files can wait for a slot, and through any time that Kimo is down.
    waiting_since = snapshot.created_at if snapshot.origin == Origin.POD else snapshot.troubled_since
    if waiting_since and timezone.now() - waiting_since > CAPTURE_DEADLINE:
        _fail(snapshot, f"It was not captured in time. {snapshot.reason}")
        return
    needs_pod = snapshot.origin not in (Origin.ARCHIVE, Origin.PARENT)
    pod = sources.find_pod(snapshot) if needs_pod else None
    spooled = Snapshot.objects.filter(organization=snapshot.organization_id, state=State.UPLOADING)
    if pod is None and snapshot.origin == Origin.POD:
        _fail(snapshot, "Its pod ended before it was captured", guest_failed=True)
    elif spooled.count() >= MAX_SPOOLED:
        snapshot.update_if_current(reason="It waits for its organization's other uploads")
    elif not needs_pod or (pod and not pod.frozen):  # A frozen pod is soon thawed.
        with captures.acquire(snapshot.organization_id):
            _capture(snapshot, pod)


def _capture(snapshot: Snapshot, pod: Pod | None) -> None:
    """Spool the files of the pod, or with None of the parent or the archive, and record how that went."""
    try:
        if snapshot.origin == Origin.PARENT:
            captured = capture.copy_parent_to_spool(snapshot)
        else:
            with sources.open_pod(snapshot, pod) if pod else sources.open_archive(snapshot) as source:
                captured = capture.write_to_spool(snapshot, source)
    except spool.SpoolFull as shortage:
        spool.remove(snapshot.pk)
        if Snapshot.objects.filter(state=State.UPLOADING).exists():  # A finished upload makes room.
            retry_at = timezone.now() + GUEST_TIMEOUT
            snapshot.update_if_current(reason=shortage.message.rstrip("."), due_at=retry_at)
        else:
            _fail(snapshot, shortage.message)
    except Unavailable as outage:
        timeout = GUEST_TIMEOUT if snapshot.origin == Origin.POD else CAPTURE_DEADLINE
        if _record_problem(snapshot, "troubled_since", outage.message, timeout):
            _fail(snapshot, outage.message, guest_failed=snapshot.origin == Origin.POD)
    except KimoError as error:
        _fail(snapshot, f"It cannot be captured. {error.message}")
    else:
        snapshot.transition_to(Snapshot.upload, reason="Captured", actor=ACTOR, **captured)


def _advance_upload(snapshot: Snapshot) -> None:
    """Upload the snapshot if its capture is on this machine. Fail it if it is late, lost or unstorable."""
    folder = spool.path(snapshot.pk, snapshot.spooled["folder"])
    if timezone.now() - snapshot.changed_at > UPLOAD_DEADLINE:
        _fail(snapshot, "It was not uploaded in time")
    elif not all((folder / stream).is_file() for stream in Use.Stream.values):
        problem = "It waits for the porter that has its capture"
        if _record_problem(snapshot, "unseen_since", problem, SPOOL_TIMEOUT):
            _fail(snapshot, "Its capture is lost, with the machine or the folder that held it")
    elif not snapshot.unseen_since or snapshot.update_if_current(unseen_since=None):
        try:
            with uploads.acquire(snapshot.organization_id):
                _upload(snapshot, folder)
        except StorageError as outage:
            if _record_problem(snapshot, "troubled_since", outage.message, STORAGE_TIMEOUT):
                _fail(snapshot, outage.message)


def _upload(snapshot: Snapshot, folder: Path) -> None:
    """Store the capture in `folder` as blocks, and make the snapshot ready. No block is written twice."""
    block_index.abandon_unconfirmed(snapshot)
    checksums = {}
    for stream in Use.Stream.values:
        with (folder / stream).open("rb") as source:
            checksums[stream] = blocks.write(snapshot, stream, source)
    blocks.delete_doomed(snapshot)
    if checksums != snapshot.spooled["checksums"]:
        _fail(snapshot, "Its capture was damaged in KIMO_SPOOL, before it was uploaded")
        return
    block_index.move_charges_from_free(snapshot)
    # If its expiry has been moved meanwhile, the next attempt has nothing left to write.
    unchanged = Q(expires_at=snapshot.expires_at, kept_for=snapshot.kept_for)
    reason, size = "Every block is stored", block_index.sum_stored_bytes(snapshot)
    snapshot.transition_to(Snapshot.finish, unchanged, reason=reason, actor=ACTOR, stored_bytes=size)


def _remove_blocks(snapshot: Snapshot) -> None:
    """Delete the blocks that only this deleting or failed snapshot uses, and record that it is done."""
    block_index.release(snapshot)
    blocks.delete_doomed(snapshot)
    if snapshot.state == State.DELETING:
        snapshot.transition_to(Snapshot.mark_deleted, reason="Its unshared blocks are removed", actor=ACTOR)
    else:
        deadlines.reschedule(snapshot, is_settled=True)


def _record_problem(snapshot: Snapshot, since_column: str, problem: str, timeout: timedelta) -> bool:
    """Record the problem, and in `since_column` when it began. Returns whether it has outlasted `timeout`."""
    since = getattr(snapshot, since_column) or timezone.now()
    snapshot.update_if_current(reason=problem.rstrip("."), **{since_column: since})
    return timezone.now() - since > timeout


def _fail(snapshot: Snapshot, reason: str, *, guest_failed: bool = False) -> None:
    snapshot.transition_to(Snapshot.fail, reason=reason.rstrip("."), actor=ACTOR, guest_failed=guest_failed)
