"""What a process has written."""

from .wire import PIECE_BYTES


class Output:
    """A stream's bytes from `start` on. A run keeps its first `limit`, and any other its last."""

    def __init__(self, limit: int, *, keeps_last: bool) -> None:
        self.limit, self.keeps_last = limit, keeps_last
        self.start, self.data, self.truncated = 0, bytearray(), False

    @property
    def end(self) -> int:
        return self.start + len(self.data)

    def add(self, data: bytes) -> None:
        if self.keeps_last:
            self.data += data
            self._drop_before(self.end - self.limit)
        else:
            self.truncated |= self.end + len(data) > self.limit
            self.data += data[: self.limit - self.end]

    def read(self, offset: int) -> tuple[int, bytes]:
        """Kimo asks for a run's output from where it has stored it, so what is before that can go."""
        offset = min(max(offset, self.start), self.end)
        if not self.keeps_last:
            self._drop_before(offset)
        return offset, bytes(self.data[offset - self.start : offset - self.start + 2 * PIECE_BYTES])

    def _drop_before(self, offset: int) -> None:
        if offset > self.start:
            del self.data[: offset - self.start]
            self.start = offset
