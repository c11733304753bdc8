"""Sends a snapshot to a pod that waits for it. That is the same for every kind, and needs no record.

A pod's status says what it awaits, and its intake takes one transfer at a time. So whoever sees such a pod
asks for a transfer, and one that was cut off is begun again at the next look.
"""

import asyncio
import time
from collections.abc import Iterable, Iterator
from contextlib import closing, suppress
from typing import Any

import msgspec

from environments.controller import guests
from environments.guest.answers import Answer, TreePart
from environments.guest.client import Guest
from environments.guest.link import Link, Unreachable
from environments.runtime import current
from environments.snapshots import blocks, trees
from environments.snapshots.models import FORMAT, Snapshot
from kimo.core.db.connections import release_connection
from kimo.core.errors import InvalidTransition
from kimo.core.scheduling.concurrency import ConcurrencyLimit

RESTORABLE = (Snapshot.State.READY, Snapshot.State.DELETING)

Frame = tuple[TreePart | Answer, bytes]

transfers = ConcurrencyLimit(6, each=4)


def send(owner_id: str, actor: str) -> None:
    for pod in current.workloads().list(owner_id):
        if pod.can_be_filled:
            snapshot = Snapshot.objects.filter(pk=pod.awaits, state__in=RESTORABLE).first()
            with (
                transfers.acquire(snapshot.organization_id if snapshot else ""),
                suppress(InvalidTransition),  # Another transfer is under way.
            ):
                intake = guests.reach(pod.ref, guests.place_in(pod))
                send_tree(intake, {"snapshot": pod.awaits}, frames_of(snapshot))


def send_tree(guest: Guest, request: dict[str, Any], frames: Iterable[Frame], wait_s: float = 0) -> None:
    """Send a tree with that request, and return once the pod has it. It may take `wait_s` more to say so."""
    # The event loop runs only for each frame, so that reading blocks can use the database.
    with asyncio.Runner() as runner, closing(runner.run(_connect(guest, request))) as link:
        with suppress(Unreachable):  # The pod may have said why it hung up.
            for part, data in frames:
                runner.run(link.send(msgspec.to_builtins(part), data))
        runner.run(link.receive(Answer, wait_s))


async def _connect(guest: Guest, request: dict[str, Any]) -> Link:
    """Its pod says that it runs a moment before it listens."""
    deadline = time.monotonic() + guests.LISTENS_WITHIN_S
    while time.monotonic() < deadline:
        with suppress(Unreachable):
            return await guest.begin_tree(request)
        await asyncio.sleep(0.03)
    return await guest.begin_tree(request)


def frames_of(snapshot: Snapshot | None) -> Iterator[Frame]:
    """An Answer tells the intake why there is no more, and that ends its pod with those words."""
    if snapshot is None or snapshot.format > FORMAT:
        yield Answer("invalid", "Its snapshot is gone, or was made by a later version of Kimo."), b""
        return
    try:
        streams = blocks.read(snapshot)
        release_connection()
        yield from trees.parts(*streams)
    except blocks.Damaged as damage:
        yield Answer("invalid", damage.message), b""
