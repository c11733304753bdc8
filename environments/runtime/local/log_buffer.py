"""The log of one command of a local pod."""

import asyncio
import os
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress

from environments.runtime.local.protocol import KEEPALIVE_S
from environments.runtime.workloads import MAX_LOG_BYTES

MAX_BYTES_PER_S = 8 * 2**20
CHUNK_BYTES = 2**16
# How far a follower can fall behind before it loses output. The command never waits for one.
MAX_BACKLOG_BYTES = 32 * 2**20


class LogBuffer:
    """The end of what a command has written, over all of its restarts.

    Offsets count from the time of its creation in nanoseconds, so those of a later pod are higher.
    """

    _draining: asyncio.Task[None]

    def __init__(self) -> None:
        self._kept = bytearray()
        self._first_offset = self._kept_offset = self._run_offset = self._previous_offset = time.time_ns()
        self._followers: dict[asyncio.Event, int] = {}
        """The event that wakes each follower, and the offset that it has reached."""
        self._is_closed = False

    @contextmanager
    def pipe(self) -> Iterator[int]:
        """Yield a descriptor for one run of the command to write to."""
        self._previous_offset, self._run_offset = self._run_offset, self._kept_offset + len(self._kept)
        readable, writable = os.pipe()
        with suppress(OSError):
            os.fchmod(writable, 0o666)  # Programs open /dev/stdout anew, and may do so as another user.
        self._draining = asyncio.create_task(self._drain(readable))
        try:
            yield writable
        finally:
            os.close(writable)

    async def wait_for_eof(self) -> None:
        """Wait up to a second for the last output of a run that has ended."""
        with suppress(TimeoutError):
            async with asyncio.timeout(1):
                await self._draining

    def close(self) -> None:
        """Let each follower end once it has everything, because the command will not run again."""
        self._is_closed = True
        self._wake_followers()

    def tail(self, lines: int) -> str:
        """Return the last lines of the current run, or of the run before if this one has been silent."""
        output = self._since(self._run_offset) or self._since(self._previous_offset)
        return b"".join(output.splitlines(keepends=True)[-lines:]).decode(errors="replace")

    async def follow(
        self, lines: int | None, after: int, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        """Send a header, and then raw output: the last `lines`, or else all from the offset `after`.

        The header is a line with the first offset, and the number of bytes before it that are no longer kept.
        Returns when the output is closed, or the client has hung up or fallen MAX_BACKLOG_BYTES behind.
        """
        requested = max(after, self._first_offset)
        if lines:
            tail = self._since(self._first_offset).splitlines(keepends=True)[-lines:]
            requested = self._kept_offset + len(self._kept) - sum(map(len, tail))
        # The cursor of a last line with no newline is past the end, and that line must not be sent again.
        has_all = self._is_closed and requested > self._kept_offset + len(self._kept)
        offset = requested if has_all else self._start_of_line(requested)
        writer.write(b"%d %d\n" % (offset, max(offset - requested, 0)))
        changed = asyncio.Event()
        try:
            while not reader.at_eof() and (index := offset - self._kept_offset) >= 0:
                changed.clear()
                chunk = self._kept[index : index + CHUNK_BYTES]
                self._followers[changed] = offset = offset + len(chunk)
                if chunk:
                    writer.write(chunk)
                    await writer.drain()
                elif self._is_closed:
                    if self._kept[index - 1 : index] not in (b"", b"\n"):
                        writer.write(b"\n")
                    return
                else:
                    with suppress(TimeoutError):
                        await asyncio.wait_for(changed.wait(), KEEPALIVE_S)
        finally:
            self._followers.pop(changed, None)

    def _since(self, offset: int) -> bytearray:
        """Return what is kept from that offset on, or if that is over MAX_LOG_BYTES, its last whole lines.

        If the last line alone is over that limit, return its end.
        """
        earliest = self._kept_offset + max(len(self._kept) - MAX_LOG_BYTES, 0)
        kept = self._kept[max(offset, earliest) - self._kept_offset :]
        if offset >= earliest:
            return kept
        _, _, whole_lines = kept.partition(b"\n")
        return whole_lines or kept

    def _start_of_line(self, offset: int) -> int:
        """Return where the line with that offset starts, or the first whole line if its start is not kept."""
        index = self._kept.rfind(b"\n", 0, max(offset - self._kept_offset, 0)) + 1
        if index == 0 and self._kept_offset > self._first_offset:
            index = self._kept.find(b"\n") + 1
        return self._kept_offset + index

    def _wake_followers(self) -> None:
        for changed in self._followers:
            changed.set()

    async def _drain(self, descriptor: int) -> None:
        """Keep the last MAX_LOG_BYTES from the pipe, and what a follower has yet to read, until it closes."""
        stream = asyncio.StreamReader()
        transport, _ = await asyncio.get_running_loop().connect_read_pipe(
            lambda: asyncio.StreamReaderProtocol(stream), os.fdopen(descriptor, "rb", 0)
        )
        with closing(transport):
            while chunk := await stream.read(CHUNK_BYTES):
                self._kept += chunk
                end = self._kept_offset + len(self._kept)
                needed = min([end - MAX_LOG_BYTES, *self._followers.values()])
                keep_from = max(needed, end - MAX_BACKLOG_BYTES, self._kept_offset)
                del self._kept[: keep_from - self._kept_offset]
                self._kept_offset = keep_from
                self._wake_followers()
                await asyncio.sleep(len(chunk) / MAX_BYTES_PER_S)  # A noisy pod must not starve the node.
