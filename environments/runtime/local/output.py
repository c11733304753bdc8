import asyncio
import os
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress

from environments.runtime.workloads import MAX_LOG_BYTES

BYTES_PER_S = 8 * 2**20


class Output:
    """The end of what a pod's current run has written, or the run before if it has been silent so far."""

    _draining: asyncio.Task[None]

    def __init__(self) -> None:
        self.kept, self.previous = bytearray(), bytearray()

    @contextmanager
    def pipe(self) -> Iterator[int]:
        """A descriptor to hand to one run of the command."""
        self.kept, self.previous = bytearray(), self.kept
        readable, writable = os.pipe()
        with suppress(OSError):
            os.fchmod(writable, 0o666)  # Programs open /dev/stdout anew, and may do so as another user.
        self._draining = asyncio.create_task(self._drain(readable))
        try:
            yield writable
        finally:
            os.close(writable)

    async def settle(self) -> None:
        """Take in the last words of a run that has ended."""
        with suppress(TimeoutError):
            async with asyncio.timeout(1):
                await self._draining

    def tail(self, lines: int) -> str:
        output = self.kept or self.previous
        return b"".join(output.splitlines(keepends=True)[-lines:]).decode(errors="replace")

    async def _drain(self, descriptor: int) -> None:
        stream = asyncio.StreamReader()
        transport, _ = await asyncio.get_running_loop().connect_read_pipe(
            lambda: asyncio.StreamReaderProtocol(stream), os.fdopen(descriptor, "rb", 0)
        )
        with closing(transport):
            while chunk := await stream.read(2**16):
                self.kept += chunk
                del self.kept[:-MAX_LOG_BYTES]
                await asyncio.sleep(len(chunk) / BYTES_PER_S)  # One noisy pod must not take the node's time.
