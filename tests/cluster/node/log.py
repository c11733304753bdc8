"""The log of one run of a container, as a container runtime keeps it and a kubelet reads it."""

import asyncio
import time
from collections import deque
from datetime import datetime, timedelta, timezone

MAX_LOG_BYTES = 10 * 2**20
PART_BYTES = 16 * 2**10
# A kubelet gives timestamps in its node's own time zone.
ZONE = timezone(timedelta(hours=2))


class Log:
    def __init__(self):
        self.lines, self.size, self.unfinished = deque(), 0, b""
        self.followers, self.is_closed = set(), False

    def __bytes__(self):
        """Return what containerd has written, which is an unfinished line only in whole parts."""
        written = len(self.unfinished) // PART_BYTES * PART_BYTES
        return b"".join(line for _, line in self.lines) + self.unfinished[:written]

    async def fill(self, reader):
        while chunk := await reader.read(2**16):
            *lines, rest = (self.unfinished + chunk).split(b"\n")
            self.unfinished = rest[-MAX_LOG_BYTES:]
            self._add([line + b"\n" for line in lines])
        self._add([self.unfinished] if self.unfinished else [])
        self.unfinished, self.is_closed = b"", True
        for queue in self.followers:
            queue.put_nowait(None)

    async def follow(self, query):
        """Yield what the kubelet's query selects, until the container has exited."""
        since = datetime.fromisoformat(query["sinceTime"]).timestamp() * 10**9 if "sinceTime" in query else 0
        batch, queue = list(self.lines)[-int(query.get("tailLines", 0)) :], asyncio.Queue()
        if self.is_closed:
            queue.put_nowait(None)
        self.followers.add(queue)
        prefix = _timestamp if query.get("timestamps") == "true" else lambda _: b""
        try:
            while batch is not None:
                yield b"".join(prefix(ns) + line for ns, line in batch if ns >= since)
                batch = await queue.get()
        finally:
            self.followers.discard(queue)

    def _add(self, lines):
        batch = [(time.time_ns(), line) for line in lines]
        self.lines += batch
        self.size += sum(map(len, lines))
        while self.size > MAX_LOG_BYTES and len(self.lines) > 1:
            self.size -= len(self.lines.popleft()[1])
        for queue in self.followers:
            queue.put_nowait(batch)


def _timestamp(ns):
    whole = datetime.fromtimestamp(ns // 10**9, ZONE).isoformat()
    return f"{whole[:19]}.{ns % 10**9:09}{whole[19:]} ".encode()
