"""The holes of a sparse file, which are neither read nor stored."""

import errno
import os
from collections.abc import Iterator, Sequence

from .wire import MAX_HOLES

MIN_HOLE_BYTES = 2**20

Span = Sequence[int]
"""An offset and a length."""


def find_holes(file_fd: int) -> list[Span]:
    """Return the file's first MAX_HOLES holes of at least MIN_HOLE_BYTES, in order."""
    status, holes, offset = os.fstat(file_fd), list[Span](), 0
    if status.st_size - status.st_blocks * 512 < MIN_HOLE_BYTES:
        return holes
    while offset < status.st_size and len(holes) < MAX_HOLES:
        start = os.lseek(file_fd, offset, os.SEEK_HOLE)
        try:
            offset = os.lseek(file_fd, start, os.SEEK_DATA)
        except OSError as error:
            if error.errno != errno.ENXIO:
                raise
            offset = status.st_size
        if offset - start >= MIN_HOLE_BYTES:
            holes.append((start, offset - start))
    return holes


def data_spans(data_bytes: int, holes: Sequence[Span]) -> Iterator[Span]:
    """Yield the offset and length of the data around the holes. The last span ends the file, even empty."""
    offset = 0
    for start, length in holes:
        yield offset, start - offset
        data_bytes, offset = data_bytes - (start - offset), start + length
    yield offset, data_bytes
