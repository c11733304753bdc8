"""Takes a workspace from its guest to this machine's spool. Only for that long is the pod frozen."""

import asyncio
import time
import zlib
from contextlib import ExitStack, aclosing
from pathlib import Path
from typing import Any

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


def take(snapshot: Snapshot, guest: Guest) -> Columns:
    """Returns what is now known of the snapshot."""
    inspector = Inspector(get_tier(snapshot.tier).disk_mib * 2**20)
    snapshot.carry_on()
    try:
        folder = spool.make(snapshot.pk, str(snapshot.lease))
        checksums, frozen_ms = asyncio.run(_receive(snapshot, guest, inspector, folder))
    except OSError as error:
        raise Invalid(f"Kimo has no room for it on the way, in KIMO_SPOOL: {error.strerror}.") from None
    spooled = {"folder": folder.name, "checksums": checksums}
    return {
        "spooled": spooled,
        "size_bytes": inspector.size_bytes,
        "entries": inspector.entries,
        "frozen_ms": frozen_ms,
    }


async def _receive(snapshot: Snapshot, guest: Guest, inspector: Inspector, folder: Path) -> tuple[Any, int]:
    checksums, began = dict.fromkeys(Use.Stream.values, 0), time.monotonic()
    with ExitStack() as open_files:
        files = {stream: open_files.enter_context((folder / stream).open("wb")) for stream in checksums}
        async with aclosing(guest.capture()) as parts:
            async for part, data in parts:
                pieces = {Use.Stream.ENTRIES: inspector.admit(part, data), Use.Stream.CONTENT: data}
                for stream, piece in pieces.items():
                    files[stream].write(piece)
                    checksums[stream] = zlib.crc32(piece, checksums[stream])
                earned_s = (
                    inspector.received_bytes / LEAST_BYTES_PER_S + inspector.entries / LEAST_ENTRIES_PER_S
                )
                if time.monotonic() - began > PATIENCE_S + earned_s:
                    raise Invalid("Its guest sent the files too slowly.")
                if snapshot.is_lost:
                    raise LeaseLost
    return checksums, part.frozen_ms
