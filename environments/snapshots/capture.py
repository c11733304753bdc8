"""Takes a workspace from its guest to this machine's spool. Only for that long is the pod frozen."""

import asyncio
import time
import zlib
from contextlib import ExitStack, aclosing
from pathlib import Path

from billing.tiers import get_tier
from environments.guest.client import Guest
from environments.snapshots.models import Snapshot, Use
from environments.snapshots.trees import Inspector
from kimo.core import spool
from kimo.core.errors import Invalid
from kimo.core.leases import LeaseLost
from kimo.core.machine import Columns

# A guest that only trickles must not keep others waiting.
PATIENCE_S = 60
LEAST_BYTES_PER_S = 4 * 2**20
LEAST_ENTRIES_PER_S = 500
LONGEST_S = 900


def take(snapshot: Snapshot, guest: Guest) -> Columns:
    """Returns what is now known of the snapshot."""
    inspector = Inspector(get_tier(snapshot.tier).disk_mib * 2**20)
    snapshot.carry_on()
    with spool.naming_shortage():
        return asyncio.run(_receive(snapshot, guest, inspector, spool.make(snapshot.pk, str(snapshot.lease))))


async def _receive(snapshot: Snapshot, guest: Guest, inspector: Inspector, folder: Path) -> Columns:
    checksums, began = dict.fromkeys(Use.Stream.values, 0), time.monotonic()
    with ExitStack() as open_files:
        files = {stream: open_files.enter_context((folder / stream).open("wb")) for stream in checksums}
        async with aclosing(guest.capture()) as parts:
            async for part, data in parts:
                pieces = {Use.Stream.ENTRIES: inspector.admit(part, data), Use.Stream.CONTENT: data}
                spool.check_room()
                for stream, piece in pieces.items():
                    files[stream].write(piece)
                    checksums[stream] = zlib.crc32(piece, checksums[stream])
                if time.monotonic() - began > _allowed_s(inspector):
                    raise Invalid("Its guest sent the files too slowly.")
                if snapshot.is_lost:
                    raise LeaseLost
    sizes = {"size_bytes": inspector.size_bytes, "entries": inspector.entries, "frozen_ms": part.frozen_ms}
    return {**sizes, "spooled": {"folder": folder.name, "checksums": checksums}}


def _allowed_s(inspector: Inspector) -> float:
    earned_s = inspector.received_bytes / LEAST_BYTES_PER_S + inspector.entries / LEAST_ENTRIES_PER_S
    return min(PATIENCE_S + earned_s, LONGEST_S)
