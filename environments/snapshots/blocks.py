"""The block store: a stream is split by content-defined chunking, and each block is stored once."""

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

from environments.snapshots import block_index
from environments.snapshots.models import Block, Snapshot, Use
from kimo.core.errors import KimoError
from kimo.core.scheduling.leases import LeaseLost
from kimo.core.storage import objects
from kimo.core.storage.objects import ObjectMissing, StorageError

# Other sizes would split the same content differently, and share nothing with what is stored.
CHUNK_SIZES = {"avg_size": 2**19, "min_size": 2**17, "max_size": 2**21}
WRITE_BATCH_SIZE = 16
READ_AHEAD = 6
DELETE_BATCH_SIZE = 24

# Hashing, compression and storage calls all release the GIL.
threads = ThreadPoolExecutor(6, "blocks")

PendingWrites = dict[Block, Future[None]]


class SnapshotDamaged(KimoError):
    status = 409
    code = "snapshot_damaged"


def write(snapshot: Snapshot, stream: str, source: IO[bytes]) -> int:
    """Store `source` as one of the snapshot's streams, and return the CRC-32 of all that was read.

    Only new blocks are written, one batch while the next is chunked. The caller has the snapshot's lease.
    """
    chunks = (bytes(chunk.data) for chunk in FastCDC(**CHUNK_SIZES).cut_stream(source))  # type: ignore[arg-type]
    position = checksum = 0
    unconfirmed: deque[PendingWrites] = deque()
    try:
        while batch := list(islice(chunks, WRITE_BATCH_SIZE)):
            digests = [hashlib.sha256(chunk).hexdigest() for chunk in batch]
            contents = dict(zip(digests, batch, strict=True))
            new = block_index.add_chunks(
                snapshot, stream, position, [(each, len(contents[each])) for each in digests]
            )
            writes = {block: threads.submit(_put_block, block, contents[block.digest]) for block in new}
            unconfirmed.append(writes)
            for chunk in batch:
                position, checksum = position + 1, zlib.crc32(chunk, checksum)
            _confirm_writes(snapshot, unconfirmed, leaving=1)
        _confirm_writes(snapshot, unconfirmed, leaving=0)
    except Exception as failure:
        wait([write for writes in unconfirmed for write in writes.values()])
        if isinstance(failure, LeaseLost):  # Their rows may be gone, and nobody else would find them.
            for block in (block for writes in unconfirmed for block in writes):
                with suppress(StorageError):
                    objects.delete(block.key)
        raise
    return checksum


def read(snapshot: Snapshot) -> list[Iterator[bytes]]:
    """Return the snapshot's entries and content, as iterators of verified blocks. Raises SnapshotDamaged."""
    uses = list(snapshot.uses.select_related("block").order_by("position"))
    # This is checked afterwards, since a snapshot whose uses have been removed would read as an empty one.
    is_whole = Q(state=Snapshot.State.READY) | Q(state=Snapshot.State.DELETING, holds__isnull=False)
    if not Snapshot.objects.filter(is_whole, pk=snapshot.pk).exists():
        raise SnapshotDamaged(f"The snapshot {snapshot.pk} has been deleted.")
    return [
        _read_blocks(snapshot, [use.block for use in uses if use.stream == stream])
        for stream in (Use.Stream.ENTRIES, Use.Stream.CONTENT)
    ]


def delete_doomed(snapshot: Snapshot) -> None:
    """Delete the unused blocks that are assigned to this snapshot: first the objects, then their rows."""
    while doomed := list(snapshot.blocks.filter(state=Block.State.DOOMED)[:DELETE_BATCH_SIZE]):
        snapshot.check_lease()
        list(threads.map(objects.delete, [block.key for block in doomed]))
        Block.objects.filter(pk__in=[block.pk for block in doomed]).delete()


def _confirm_writes(snapshot: Snapshot, unconfirmed: deque[PendingWrites], *, leaving: int) -> None:
    """Wait for the oldest batches of writes and record them as stored, until only `leaving` are left."""
    while len(unconfirmed) > leaving:
        snapshot.check_lease()
        for write in unconfirmed[0].values():
            write.result()
        if unconfirmed[0]:
            block_index.confirm(snapshot, list(unconfirmed[0]))
        unconfirmed.popleft()


def _read_blocks(snapshot: Snapshot, blocks: list[Block]) -> Iterator[bytes]:
    """Yield the content of each block, reading ahead. A bad one is marked, and raises SnapshotDamaged."""
    reads = ((block, threads.submit(_get_block, block)) for block in blocks)
    ahead = deque(islice(reads, READ_AHEAD))
    while ahead:
        block, content = ahead.popleft()
        ahead.extend(islice(reads, 1))
        try:
            yield content.result()
        except SnapshotDamaged as damage:
            if not block_index.mark_damaged(block):
                raise StorageError("A block was replaced while it was being read.") from None
            raise SnapshotDamaged(f"The snapshot {snapshot.pk} is damaged: {damage.message}.") from None


def _put_block(block: Block, content: bytes) -> None:
    """Compress and store the block's content, and set its `stored_bytes` without saving the row."""
    packed = zstandard.compress(content, 3)
    block.stored_bytes = len(packed)
    objects.check_room()
    objects.put(block.key, packed)


def _get_block(block: Block) -> bytes:
    """Return the block's content. Raises SnapshotDamaged if it is missing or does not match its hash."""
    try:
        packed = objects.get(block.key)
    except ObjectMissing:
        raise SnapshotDamaged(f"block {block.digest[:16]} is missing from object storage") from None
    with suppress(zstandard.ZstdError):
        if zstandard.frame_content_size(packed) == block.length:  # This bounds the memory that is used.
            content = zstandard.decompress(packed)
            if hashlib.sha256(content).hexdigest() == block.digest:
                return content
    raise SnapshotDamaged(f"block {block.digest[:16]} does not match its hash")
