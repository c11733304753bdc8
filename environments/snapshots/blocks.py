"""The block store: a stream is cut where its content says, and each piece is kept once, compressed."""

import hashlib
import zlib
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from itertools import islice
from typing import IO

import zstandard
from django.db.models import Q
from pyfastcdc import FastCDC

from environments.snapshots import ledger
from environments.snapshots.models import Block, Snapshot, Use
from kimo.core.errors import KimoError
from kimo.core.scheduling.leases import LeaseLost
from kimo.core.storage import objects
from kimo.core.storage.objects import Missing, StorageError

# Other sizes would cut the same content elsewhere, and share nothing with what is stored.
CUTS = {"avg_size": 2**19, "min_size": 2**17, "max_size": 2**21}
BATCH = 16
READ_AHEAD = 6
REMOVED_AT_ONCE = 24

# The hash, the compression and the storage all let other threads run.
threads = ThreadPoolExecutor(6, "blocks")

Writes = dict[Block, Future[None]]


class Damaged(KimoError):
    status = 409
    code = "snapshot_damaged"


def write(snapshot: Snapshot, stream: str, source: IO[bytes]) -> int:
    """Returns the CRC-32 of all that it has read. One batch is written while the next is cut."""
    chunks = (bytes(chunk.data) for chunk in FastCDC(**CUTS).cut_stream(source))  # type: ignore[arg-type]
    position = checksum = 0
    unconfirmed: deque[Writes] = deque()
    try:
        while batch := list(islice(chunks, BATCH)):
            digests = [hashlib.sha256(chunk).hexdigest() for chunk in batch]
            contents = dict(zip(digests, batch, strict=True))
            new = ledger.enter(snapshot, stream, position, [(each, len(contents[each])) for each in digests])
            unconfirmed.append({block: threads.submit(_put, block, contents[block.digest]) for block in new})
            for chunk in batch:
                position, checksum = position + 1, zlib.crc32(chunk, checksum)
            _confirm(snapshot, unconfirmed, leaving=1)
        _confirm(snapshot, unconfirmed, leaving=0)
    except Exception as failure:
        wait([write for writes in unconfirmed for write in writes.values()])
        if isinstance(failure, LeaseLost):  # Their rows may be gone, and nobody else would find them.
            for block in (block for writes in unconfirmed for block in writes):
                with suppress(StorageError):
                    objects.delete(block.key)
        raise
    return checksum


def read(snapshot: Snapshot) -> list[Iterator[bytes]]:
    """Return its entries and its content. Each block is checked against its hash before it is given out."""
    uses = list(snapshot.uses.select_related("block").order_by("position"))
    # Asked afterwards, since a snapshot whose uses have been removed would read as an empty one.
    is_whole = Q(state=Snapshot.State.READY) | Q(state=Snapshot.State.DELETING, holds__isnull=False)
    if not Snapshot.objects.filter(is_whole, pk=snapshot.pk).exists():
        raise Damaged(f"The snapshot {snapshot.pk} has been deleted.")
    return [
        _read(snapshot, [use.block for use in uses if use.stream == stream])
        for stream in (Use.Stream.ENTRIES, Use.Stream.CONTENT)
    ]


def collect(snapshot: Snapshot) -> None:
    """Remove the doomed blocks that are this snapshot's to remove."""
    while doomed := list(snapshot.blocks.filter(state=Block.State.DOOMED)[:REMOVED_AT_ONCE]):
        snapshot.check_lease()
        list(threads.map(objects.delete, [block.key for block in doomed]))
        Block.objects.filter(pk__in=[block.pk for block in doomed]).delete()


def _confirm(snapshot: Snapshot, unconfirmed: deque[Writes], *, leaving: int) -> None:
    while len(unconfirmed) > leaving:
        snapshot.check_lease()
        for write in unconfirmed[0].values():
            write.result()
        if unconfirmed[0]:
            ledger.confirm(snapshot, list(unconfirmed[0]))
        unconfirmed.popleft()


def _read(snapshot: Snapshot, blocks: list[Block]) -> Iterator[bytes]:
    reads = ((block, threads.submit(_get, block)) for block in blocks)
    ahead = deque(islice(reads, READ_AHEAD))
    while ahead:
        block, content = ahead.popleft()
        ahead.extend(islice(reads, 1))
        try:
            yield content.result()
        except Damaged as damage:
            if not ledger.report_damage(block):
                raise StorageError("A block was replaced while it was being read.") from None
            raise Damaged(f"The snapshot {snapshot.pk} is damaged: {damage.message}.") from None


def _put(block: Block, content: bytes) -> None:
    packed = zstandard.compress(content, 3)
    block.stored_bytes = len(packed)
    objects.check_room()
    objects.put(block.key, packed)


def _get(block: Block) -> bytes:
    try:
        packed = objects.get(block.key)
    except Missing:
        raise Damaged(f"block {block.digest[:16]} is missing from object storage") from None
    with suppress(zstandard.ZstdError):
        if zstandard.frame_content_size(packed) == block.length:  # It decides how much memory is taken.
            content = zstandard.decompress(packed)
            if hashlib.sha256(content).hexdigest() == block.digest:
                return content
    raise Damaged(f"block {block.digest[:16]} does not match its hash")
