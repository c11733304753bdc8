"""Copies a workspace from its source to this machine's spool. The pod is frozen only for that long."""

import asyncio
import time
import zlib
from collections.abc import AsyncGenerator
from contextlib import ExitStack, aclosing
from pathlib import Path
from typing import Protocol

from billing.tiers import get_tier
from environments.guest.replies import TreePart
from environments.snapshots import blocks
from environments.snapshots.models import Snapshot, Use
from environments.snapshots.trees import TreeValidator
from kimo.core.db.state_machine import Columns
from kimo.core.errors import Invalid
from kimo.core.scheduling.leases import LeaseLost
from kimo.core.storage import spool

# A capture's timeout grows with what it has received, so that a slow guest cannot keep others waiting.
BASE_TIMEOUT_S = 60
MIN_BYTES_PER_S = 4 * 2**20
MIN_ENTRIES_PER_S = 500
MAX_TIMEOUT_S = 900
MAX_STORED_BYTES = 64 * 2**30


class TreeSource(Protocol):
    def capture(self) -> AsyncGenerator[tuple[TreePart, bytes], None]:
        """Yield the files as a tree."""


def max_size_bytes(snapshot: Snapshot) -> int:
    """Return the limit on the snapshot's size. A stored workspace is saved even if it exceeds its tier."""
    is_stored = snapshot.origin in (Snapshot.Origin.STORE, Snapshot.Origin.POD_OR_STORE)
    return MAX_STORED_BYTES if is_stored else get_tier(snapshot.tier).disk_mib * 2**20


def write_to_spool(snapshot: Snapshot, source: TreeSource) -> Columns:
    """Write the source's files to the spool, and return the snapshot's new columns. Needs its lease."""
    validator = TreeValidator(max_size_bytes(snapshot))
    snapshot.check_lease()
    with spool.translate_os_errors():
        folder = spool.make_folder(snapshot.pk, str(snapshot.lease))
        return asyncio.run(_receive(snapshot, source, validator, folder))


def copy_parent_to_spool(snapshot: Snapshot) -> Columns:
    """Do as `write_to_spool` does, with the streams of the snapshot's parent, which it holds."""
    parent, checksums = Snapshot.objects.get(pk=snapshot.parent_id), {}
    with spool.translate_os_errors():
        folder = spool.make_folder(snapshot.pk, str(snapshot.lease))
        for stream, pieces in zip(Use.Stream.values, blocks.read(parent), strict=True):
            checksums[stream] = 0
            with (folder / stream).open("wb") as file:
                for piece in pieces:
                    spool.check_room()
                    snapshot.check_lease()
                    file.write(piece)
                    checksums[stream] = zlib.crc32(piece, checksums[stream])
    sizes = {"size_bytes": parent.size_bytes, "entries": parent.entries, "frozen_ms": 0}
    return {**sizes, "spooled": {"folder": folder.name, "checksums": checksums}}


async def _receive(snapshot: Snapshot, source: TreeSource, validator: TreeValidator, folder: Path) -> Columns:
    """Write the source's two streams into `folder`, and return the columns with their sizes and checksums.

    Raises if the tree is invalid, too large or too slow, the spool is full, or the lease is lost.
    """
    checksums, began = dict.fromkeys(Use.Stream.values, 0), time.monotonic()
    with ExitStack() as open_files:
        files = {stream: open_files.enter_context((folder / stream).open("wb")) for stream in checksums}
        async with aclosing(source.capture()) as parts:
            async for part, data in parts:
                pieces = {Use.Stream.ENTRIES: validator.check_frame(part, data), Use.Stream.CONTENT: data}
                spool.check_room()
                for stream, piece in pieces.items():
                    files[stream].write(piece)
                    checksums[stream] = zlib.crc32(piece, checksums[stream])
                if time.monotonic() - began > _timeout_s(validator):
                    raise Invalid("Its guest sent the files too slowly.")
                if snapshot.is_lease_lost:
                    raise LeaseLost
    sizes = {"size_bytes": validator.size_bytes, "entries": validator.entries, "frozen_ms": part.frozen_ms}
    return {**sizes, "spooled": {"folder": folder.name, "checksums": checksums}}


def _timeout_s(validator: TreeValidator) -> float:
    """Return how long a capture may have taken, given the bytes and entries that it has received so far."""
    earned_s = validator.received_bytes / MIN_BYTES_PER_S + validator.entries / MIN_ENTRIES_PER_S
    return min(BASE_TIMEOUT_S + earned_s, MAX_TIMEOUT_S)
