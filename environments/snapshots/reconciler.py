"""Takes a snapshot from state to state. It runs in the porter. Any step can be cut off and begun again."""

from datetime import timedelta
from pathlib import Path

from django.db.models import Q
from django.utils import timezone

from environments.runtime.pod import Pod
from environments.snapshots import blocks, capture, ledger, sources
from environments.snapshots.models import Snapshot, Use
from kimo.core.errors import KimoError, Unavailable
from kimo.core.scheduling import deadlines
from kimo.core.scheduling.concurrency import ConcurrencyLimit
from kimo.core.storage import spool
from kimo.core.storage.objects import StorageError

ACTOR = "porter"
CAPTURE_DEADLINE = timedelta(minutes=15)
UPLOAD_DEADLINE = timedelta(hours=6)
# For how long each of these may keep failing.
GUEST_PATIENCE = timedelta(seconds=20)
STORAGE_PATIENCE = timedelta(minutes=10)
SPOOL_PATIENCE = timedelta(minutes=2)
# For one organization. Its next capture waits, so that it cannot fill the spool.
MOST_SPOOLED = 4
State, Origin = Snapshot.State, Snapshot.Origin

captures, uploads, removals = (
    ConcurrencyLimit(4, each=2),
    ConcurrencyLimit(2, each=1),
    ConcurrencyLimit(2, each=1),
)


def reconcile(snapshot_id: str, actor: str) -> None:
    """Advance the snapshot, unless another porter has its lease."""
    snapshot = Snapshot.objects.filter(pk=snapshot_id).first()
    if snapshot and snapshot.take_lease():
        with snapshot.renewing_lease():
            _advance(snapshot)


def _advance(snapshot: Snapshot) -> None:
    """Capture, upload, expire or remove the snapshot, as its state calls for. Hold its lease."""
    if snapshot.state == State.CREATING:
        _tend_capture(snapshot)
    if snapshot.state == State.UPLOADING:
        _tend_upload(snapshot)
    if snapshot.state not in (State.CREATING, State.UPLOADING):
        spool.remove(snapshot.pk)
    if snapshot.state == State.READY and snapshot.has_expired():
        unchanged = Q(expires_at=snapshot.expires_at)
        snapshot.transition_to(Snapshot.delete_data, unchanged, reason="It has expired", actor=ACTOR)
    elif snapshot.state == State.READY and snapshot.due_at != snapshot.expires_at:  # `kept_for` has changed.
        ledger.move_charges_from_free(snapshot)
        unchanged = Q(expires_at=snapshot.expires_at, kept_for=snapshot.kept_for)
        snapshot.update_if_current(unchanged, due_at=snapshot.expires_at)
    if snapshot.state in (State.DELETING, State.ERROR) and snapshot.due_at and not snapshot.holds.exists():
        with removals.acquire(snapshot.organization_id):
            _remove(snapshot)


def _tend_capture(snapshot: Snapshot) -> None:
    # Stored files can wait for their turn, and through any time that Kimo is down.
    waiting_since = snapshot.created_at if snapshot.origin == Origin.POD else snapshot.troubled_since
    if waiting_since and timezone.now() - waiting_since > CAPTURE_DEADLINE:
        _fail(snapshot, f"It was not captured in time. {snapshot.reason}")
        return
    pod = None if snapshot.origin == Origin.ARCHIVE else sources.find_pod(snapshot)
    spooled = Snapshot.objects.filter(organization=snapshot.organization_id, state=State.UPLOADING)
    if pod is None and snapshot.origin == Origin.POD:
        _fail(snapshot, "Its pod ended before it was captured", guest_failed=True)
    elif spooled.count() >= MOST_SPOOLED:
        snapshot.update_if_current(reason="It waits for its organization's other uploads")
    elif snapshot.origin == Origin.ARCHIVE or (pod and not pod.frozen):  # Its owner is about to thaw it.
        with captures.acquire(snapshot.organization_id):
            _capture(snapshot, pod)


def _capture(snapshot: Snapshot, pod: Pod | None) -> None:
    try:
        with sources.open_pod(snapshot, pod) if pod else sources.open_archive(snapshot) as source:
            captured = capture.take(snapshot, source)
    except spool.Full as shortage:
        spool.remove(snapshot.pk)
        if Snapshot.objects.filter(state=State.UPLOADING).exists():  # That will make room.
            snapshot.update_if_current(
                reason=shortage.message.rstrip("."), due_at=timezone.now() + GUEST_PATIENCE
            )
        else:
            _fail(snapshot, shortage.message)
    except Unavailable as silence:
        timeout = GUEST_PATIENCE if snapshot.origin == Origin.POD else CAPTURE_DEADLINE
        if _has_lasted(snapshot, "troubled_since", silence.message, timeout):
            _fail(snapshot, silence.message, guest_failed=snapshot.origin == Origin.POD)
    except KimoError as refusal:
        _fail(snapshot, f"It cannot be captured. {refusal.message}")
    else:
        snapshot.transition_to(Snapshot.upload, reason="Captured", actor=ACTOR, **captured)


def _tend_upload(snapshot: Snapshot) -> None:
    folder = spool.path(snapshot.pk, snapshot.spooled["folder"])
    if timezone.now() - snapshot.changed_at > UPLOAD_DEADLINE:
        _fail(snapshot, "It was not uploaded in time")
    elif not all((folder / stream).is_file() for stream in Use.Stream.values):
        if _has_lasted(
            snapshot, "unseen_since", "It waits for the porter that has its capture", SPOOL_PATIENCE
        ):
            _fail(snapshot, "Its capture is lost, with the machine or the folder that held it")
    elif not snapshot.unseen_since or snapshot.update_if_current(unseen_since=None):
        try:
            with uploads.acquire(snapshot.organization_id):
                _upload(snapshot, folder)
        except StorageError as outage:
            if _has_lasted(snapshot, "troubled_since", outage.message, STORAGE_PATIENCE):
                _fail(snapshot, outage.message)


def _upload(snapshot: Snapshot, folder: Path) -> None:
    """Blocks that an earlier attempt has stored are found again, and not written twice."""
    ledger.abandon_unconfirmed(snapshot)
    checksums = {}
    for stream in Use.Stream.values:
        with (folder / stream).open("rb") as source:
            checksums[stream] = blocks.write(snapshot, stream, source)
    blocks.collect(snapshot)
    if checksums != snapshot.spooled["checksums"]:
        _fail(snapshot, "Its capture was damaged in KIMO_SPOOL, before it was uploaded")
        return
    ledger.move_charges_from_free(snapshot)
    # If its expiry has been moved meanwhile, the next attempt has nothing left to write.
    unchanged = Q(expires_at=snapshot.expires_at, kept_for=snapshot.kept_for)
    size = ledger.stored_bytes(snapshot)
    snapshot.transition_to(
        Snapshot.finish, unchanged, reason="Every block is stored", actor=ACTOR, stored_bytes=size
    )


def _remove(snapshot: Snapshot) -> None:
    ledger.release(snapshot)
    blocks.collect(snapshot)
    if snapshot.state == State.DELETING:
        snapshot.transition_to(
            Snapshot.vanish, reason="What no other snapshot uses has been removed", actor=ACTOR
        )
    else:
        deadlines.reschedule(snapshot, is_settled=True)


def _has_lasted(snapshot: Snapshot, clock: str, trouble: str, patience: timedelta) -> bool:
    """Notes the trouble, and in the column `clock` since when there has been any."""
    since = getattr(snapshot, clock) or timezone.now()
    snapshot.update_if_current(reason=trouble.rstrip("."), **{clock: since})
    return timezone.now() - since > patience


def _fail(snapshot: Snapshot, reason: str, *, guest_failed: bool = False) -> None:
    snapshot.transition_to(Snapshot.fail, reason=reason.rstrip("."), actor=ACTOR, guest_failed=guest_failed)
