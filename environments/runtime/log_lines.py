"""Splits a followed log into lines, in the same way for both runtimes."""

from collections.abc import AsyncIterable, AsyncIterator

MAX_LOG_LINE_BYTES = 2**18
# With room for a timestamp, so that a line which was cut is always longer than the limit.
KEPT_LINE_BYTES = MAX_LOG_LINE_BYTES + 64

# Pairs of a cursor, which rises from line to line within one log, and a line without its newline.
LogLines = list[tuple[int, bytes]]


async def split_lines(chunks: AsyncIterable[bytes], offset: int = 0) -> AsyncIterator[LogLines]:
    """Yield the lines that each chunk completes, with the offset of each line's end as its cursor.

    The first chunk begins at `offset`. A line is cut at KEPT_LINE_BYTES, and an unfinished one is dropped.
    """
    unfinished = b""
    async for chunk in chunks:
        *pieces, rest = chunk.split(b"\n")
        lines = []
        for piece in pieces:
            offset += len(piece) + 1
            lines.append((offset, (unfinished + piece)[:KEPT_LINE_BYTES]))
            unfinished = b""
        offset, unfinished = offset + len(rest), (unfinished + rest)[:KEPT_LINE_BYTES]
        yield lines
