"""Takes a snapshot from state to state. It runs in the porter. Any step can be cut off and begun again."""

from datetime import timedelta

from django.db.models import Q
from django.utils import timezone

from environments.control import guests
from environments.runtime import current
from environments.snapshots import blocks, capture, ledger
from environments.snapshots.models import Snapshot, Use
from kimo.core import deadlines, spool
from kimo.core.errors import DatabaseUnavailable, KimoError, Unavailable
from kimo.core.leases import Slots

ACTOR = "porter"
# How long a step may keep failing, and how long it may take in all.
CAPTURE_RETRIES, CAPTURE_DEADLINE = timedelta(seconds=20), timedelta(minutes=15)
UPLOAD_RETRIES, UPLOAD_DEADLINE = timedelta(minutes=2), timedelta(hours=6)
State = Snapshot.State

captures, uploads = Slots(4), Slots(2)


def reconcile(snapshot: Snapshot) -> None:
    """With its lease held."""
    if snapshot.state == State.CREATING:
        _capture(snapshot)
    if snapshot.state == State.UPLOADING:
        _upload(snapshot)
    if snapshot.state not in (State.CREATING, State.UPLOADING):
        spool.remove(snapshot.pk)
    if snapshot.state == State.READY and snapshot.has_expired():
        unchanged = Q(expires_at=snapshot.expires_at)
        snapshot.move(Snapshot.delete_data, unchanged, reason="It has expired", actor=ACTOR)
    if snapshot.state in (State.DELETING, State.ERROR) and not snapshot.holds.exists():
        _remove(snapshot)


def _capture(snapshot: Snapshot) -> None:
    if timezone.now() - snapshot.created_at > CAPTURE_DEADLINE:
        _fail(snapshot, f"It was not captured in time. {snapshot.reason}")
        return
    pods = current.workloads().list(snapshot.source_id)
    if not (pod := next((pod for pod in pods if not pod.gone), None)):
        _fail(snapshot, "Its pod ended before it was captured", guest_failed=True)
    elif not pod.frozen:  # Its owner is about to thaw it.
        try:
            with captures.one():
                captured = capture.take(snapshot, guests.reach(pod.ref, guests.place_in(pod)))
        except Unavailable as silence:
            _retry(snapshot, silence, CAPTURE_RETRIES, guest_failed=True)
        except KimoError as refusal:
            _fail(snapshot, f"It cannot be captured. {refusal.message}")
        else:
            snapshot.move(Snapshot.upload, reason="Captured", actor=ACTOR, **captured)


def _upload(snapshot: Snapshot) -> None:
    if timezone.now() - snapshot.changed_at > UPLOAD_DEADLINE:
        _fail(snapshot, "It was not uploaded in time")
        return
    try:
        is_intact = _store(snapshot)
    except DatabaseUnavailable:
        raise
    except Unavailable as outage:
        _retry(snapshot, outage, UPLOAD_RETRIES)
        return
    if is_intact:
        stored = {"stored_bytes": ledger.stored_bytes(snapshot)}
        # If its expiry has been moved meanwhile, the next attempt has nothing left to write.
        unchanged = Q(expires_at=snapshot.expires_at)
        snapshot.move(Snapshot.finish, unchanged, reason="Every block is stored", actor=ACTOR, **stored)
    else:
        _fail(snapshot, "Its capture was damaged in KIMO_SPOOL, before it was uploaded")


def _store(snapshot: Snapshot) -> bool:
    """Blocks that an earlier attempt has stored are found again, and not written twice."""
    folder, checksums = spool.path(snapshot.pk, snapshot.spooled["folder"]), {}
    try:
        folder.stat()
        with uploads.one():
            ledger.abandon_unconfirmed(snapshot)
            for stream in Use.Stream.values:
                with (folder / stream).open("rb") as source:
                    checksums[stream] = blocks.write(snapshot, stream, source)
    except OSError:
        raise Unavailable("Its capture is lost, with the machine or the folder that held it.") from None
    blocks.collect(snapshot)
    return checksums == snapshot.spooled["checksums"]


def _remove(snapshot: Snapshot) -> None:
    ledger.release(snapshot)
    blocks.collect(snapshot)
    if snapshot.state == State.DELETING:
        snapshot.move(Snapshot.vanish, reason="What no other snapshot uses has been removed", actor=ACTOR)
    else:
        deadlines.reschedule(snapshot, is_settled=True)


def _retry(
    snapshot: Snapshot, trouble: KimoError, patience: timedelta, *, guest_failed: bool = False
) -> None:
    since = snapshot.troubled_since or timezone.now()
    if timezone.now() - since > patience:
        _fail(snapshot, trouble.message, guest_failed=guest_failed)
    else:
        snapshot.amend(troubled_since=since, reason=trouble.message.rstrip("."))


def _fail(snapshot: Snapshot, reason: str, *, guest_failed: bool = False) -> None:
    snapshot.move(Snapshot.fail, reason=reason.rstrip("."), actor=ACTOR, guest_failed=guest_failed)
