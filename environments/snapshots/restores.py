"""Sends a snapshot to a pod that waits for it, in the same way for every kind. No row records a transfer.

A pod's status names the snapshot that it awaits, and its restore receiver takes one transfer at a time. So
whoever sees such a pod queues a transfer, and the next reconcile queues one again if that was cut off.
"""

import asyncio
from collections.abc import Iterable, Iterator
from contextlib import closing, suppress
from typing import Any

import msgspec

from environments.controller import guests
from environments.guest.channel import Unreachable
from environments.guest.client import Guest
from environments.guest.replies import StatusReply, TreePart
from environments.runtime import current
from environments.snapshots import blocks, trees
from environments.snapshots.models import FORMAT, Snapshot
from kimo.core.db.connections import release_connection
from kimo.core.errors import InvalidTransition
from kimo.core.scheduling.concurrency import ConcurrencyLimit

RESTORABLE = (Snapshot.State.READY, Snapshot.State.DELETING)

Frame = tuple[TreePart | StatusReply, bytes]

transfers = ConcurrencyLimit(6, each=4)


def send(owner_id: str, actor: str) -> None:
    """Send each of the owner's pods the snapshot that it waits for, unless another transfer is under way."""
    for pod in current.workloads().list(owner_id):
        if pod.can_receive_snapshot:
            snapshot = Snapshot.objects.filter(pk=pod.awaited_snapshot, state__in=RESTORABLE).first()
            with (
                transfers.acquire(snapshot.organization_id if snapshot else ""),
                suppress(InvalidTransition),  # Another transfer is under way.
            ):
                receiver = guests.get_client(pod.ref, guests.address_in(pod))
                send_tree(receiver, {"snapshot": pod.awaited_snapshot}, read_frames(snapshot))


def send_tree(guest: Guest, request: dict[str, Any], frames: Iterable[Frame], wait_s: float = 0) -> None:
    """Send the request and then the frames, and wait for the guest to confirm, for an extra `wait_s`."""
    connecting = guests.retry_until_listening(lambda: guest.open_tree_upload(request))
    # The event loop runs only for each frame, so that reading blocks can use the database.
    with asyncio.Runner() as runner, closing(runner.run(connecting)) as link:
        with suppress(Unreachable):  # The pod may have said why it hung up.
            for part, data in frames:
                runner.run(link.send(msgspec.to_builtins(part), data))
        runner.run(link.receive(StatusReply, wait_s))


def read_frames(snapshot: Snapshot | None) -> Iterator[Frame]:
    """Yield the snapshot's frames. If it is missing or damaged, end with an error that fails the pod."""
    if snapshot is None or snapshot.format > FORMAT:
        yield StatusReply("invalid", "Its snapshot is gone, or was made by a later version of Kimo."), b""
        return
    try:
        streams = blocks.read(snapshot)
        release_connection()
        yield from trees.to_frames(*streams)
    except blocks.SnapshotDamaged as damage:
        yield StatusReply("invalid", damage.message), b""
