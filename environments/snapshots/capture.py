"""Takes a workspace from its source to this machine's spool. Only for that long is the pod frozen."""

import asyncio
import time
import zlib
from collections.abc import AsyncGenerator
from contextlib import ExitStack, aclosing
from pathlib import Path
from typing import Protocol

from billing.tiers import get_tier
from environments.guest.answers import TreePart
from environments.snapshots.models import Snapshot, Use
from environments.snapshots.trees import Inspector
from kimo.core.db.state_machine import Columns
from kimo.core.errors import Invalid
from kimo.core.scheduling.leases import LeaseLost
from kimo.core.storage import spool

# A guest that only trickles must not keep others waiting.
PATIENCE_S = 60
LEAST_BYTES_PER_S = 4 * 2**20
LEAST_ENTRIES_PER_S = 500
LONGEST_S = 900
MAX_STORED_BYTES = 64 * 2**30


class Source(Protocol):
    def capture(self) -> AsyncGenerator[tuple[TreePart, bytes], None]:
        """Yield the files as a tree."""


def room_bytes(snapshot: Snapshot) -> int:
    """Return how large its files may be. A stored workspace is saved even if it is past its tier's disk."""
    is_stored = snapshot.origin in (Snapshot.Origin.STORE, Snapshot.Origin.POD_OR_STORE)
    return MAX_STORED_BYTES if is_stored else get_tier(snapshot.tier).disk_mib * 2**20


def take(snapshot: Snapshot, source: Source) -> Columns:
    """Write the source's files to the spool, and return what is now known of the snapshot."""
    inspector = Inspector(room_bytes(snapshot))
    snapshot.check_lease()
    with spool.naming_shortage():
        return asyncio.run(
            _receive(snapshot, source, inspector, spool.make(snapshot.pk, str(snapshot.lease)))
        )


async def _receive(snapshot: Snapshot, source: Source, inspector: Inspector, folder: Path) -> Columns:
    checksums, began = dict.fromkeys(Use.Stream.values, 0), time.monotonic()
    with ExitStack() as open_files:
        files = {stream: open_files.enter_context((folder / stream).open("wb")) for stream in checksums}
        async with aclosing(source.capture()) as parts:
            async for part, data in parts:
                pieces = {Use.Stream.ENTRIES: inspector.admit(part, data), Use.Stream.CONTENT: data}
                spool.check_room()
                for stream, piece in pieces.items():
                    files[stream].write(piece)
                    checksums[stream] = zlib.crc32(piece, checksums[stream])
                if time.monotonic() - began > _allowed_s(inspector):
                    raise Invalid("Its guest sent the files too slowly.")
                if snapshot.is_lease_lost:
                    raise LeaseLost
    sizes = {"size_bytes": inspector.size_bytes, "entries": inspector.entries, "frozen_ms": part.frozen_ms}
    return {**sizes, "spooled": {"folder": folder.name, "checksums": checksums}}


def _allowed_s(inspector: Inspector) -> float:
    earned_s = inspector.received_bytes / LEAST_BYTES_PER_S + inspector.entries / LEAST_ENTRIES_PER_S
    return min(PATIENCE_S + earned_s, LONGEST_S)
