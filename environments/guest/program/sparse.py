"""The holes of a sparse file, which are neither read nor stored."""

import errno
import os
from collections.abc import Iterator, Sequence

from .wire import MAX_HOLES

SMALLEST_HOLE = 2**20

Span = Sequence[int]
"""An offset and a length."""


def holes_of(file: int) -> list[Span]:
    """Return the open file's first large holes, in order."""
    status, holes, offset = os.fstat(file), list[Span](), 0
    if status.st_size - status.st_blocks * 512 < SMALLEST_HOLE:
        return holes
    while offset < status.st_size and len(holes) < MAX_HOLES:
        start = os.lseek(file, offset, os.SEEK_HOLE)
        try:
            offset = os.lseek(file, start, os.SEEK_DATA)
        except OSError as error:
            if error.errno != errno.ENXIO:
                raise
            offset = status.st_size
        if offset - start >= SMALLEST_HOLE:
            holes.append((start, offset - start))
    return holes


def data_spans(data_bytes: int, holes: Sequence[Span]) -> Iterator[Span]:
    """Yield the spans around the holes. The last one ends where the file does, and may be empty."""
    offset = 0
    for start, length in holes:
        yield offset, start - offset
        data_bytes, offset = data_bytes - (start - offset), start + length
    yield offset, data_bytes
