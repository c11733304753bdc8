"""The buffer for one output stream of a process."""

from .wire import CHUNK_BYTES


class OutputBuffer:
    """Holds a stream from offset `start` on: its first `limit` bytes, or with `keeps_last`, its last."""

    def __init__(self, limit: int, *, keeps_last: bool) -> None:
        self.limit, self.keeps_last = limit, keeps_last
        self.start, self.data, self.truncated = 0, bytearray(), False

    @property
    def end(self) -> int:
        return self.start + len(self.data)

    def add(self, data: bytes) -> None:
        """Append the data. Past `limit`, discard the oldest bytes if `keeps_last`, and else the newest."""
        if self.keeps_last:
            self.data += data
            self._discard_before(self.end - self.limit)
        else:
            self.truncated |= self.end + len(data) > self.limit
            self.data += data[: self.limit - self.end]

    def read(self, offset: int) -> tuple[int, bytes]:
        """Return the nearest offset that is still held, and up to two chunks of data from there.

        Unless `keeps_last`, the bytes before the offset are freed, since Kimo has stored them.
        """
        offset = min(max(offset, self.start), self.end)
        if not self.keeps_last:
            self._discard_before(offset)
        return offset, bytes(self.data[offset - self.start : offset - self.start + 2 * CHUNK_BYTES])

    def _discard_before(self, offset: int) -> None:
        if offset > self.start:
            del self.data[: offset - self.start]
            self.start = offset
