"""Stores a run's stdout and stderr, and the results of a run of code.

A stream's head, its first 64 KiB, is in the run's row. Whole blocks after that are in object storage, at
`runs/v1/<run>/<stream>-<number>`. Its tail, which does not yet fill a block, is in the row too.
"""

import codecs
from collections.abc import Iterator
from dataclasses import dataclass

from django.db.models import F, Sum

from environments.runs.models import Run, RunOutputTotal
from kimo.core.db.state_machine import Columns
from kimo.core.storage import objects

KEY_PREFIX = "runs/v1"
MAX_STREAM_BYTES = 16 * 2**20
HEAD_BYTES = 64 * 2**10
BLOCK_BYTES = 256 * 2**10

Blocks = dict[str, bytes]


@dataclass(frozen=True)
class Stream:
    run: Run
    name: str

    @property
    def size(self) -> int:
        return getattr(self.run, f"{self.name}_bytes")

    @property
    def text(self) -> str:
        """The stream's head as text, without a last character that is cut in half."""
        decoder = codecs.getincrementaldecoder("utf-8")("replace")
        return decoder.decode(self._column("head"), final=self.size <= HEAD_BYTES)

    def refresh(self) -> None:
        """Reload the run's state and this stream's columns."""
        columns = [f"{self.name}_{part}" for part in ("head", "tail", "bytes")]
        self.run.refresh_from_db(fields=["state", *columns])

    def plan_append(self, data: bytes) -> tuple[Columns, Blocks]:
        """Return the columns to update and the blocks to store, to append the data up to the size cap."""
        if not (data := data[: MAX_STREAM_BYTES - self.size]):
            return {}, {}
        columns: Columns = {f"{self.name}_bytes": self.size + len(data)}
        if head_room := max(HEAD_BYTES - self.size, 0):
            columns[f"{self.name}_head"] = self._column("head") + data[:head_room]
        rest = self._column("tail") + data[head_room:]
        count = len(rest) // BLOCK_BYTES
        columns[f"{self.name}_tail"] = rest[count * BLOCK_BYTES :]
        first = self._block_count
        return columns, {self._key(first + n): rest[n * BLOCK_BYTES :][:BLOCK_BYTES] for n in range(count)}

    def read(self, offset: int) -> bytes:
        """Return the bytes from `offset` to the end of the head, block or tail that it is in, if any."""
        if offset < HEAD_BYTES:
            return self._column("head")[offset:]
        number, block_offset = divmod(offset - HEAD_BYTES, BLOCK_BYTES)
        if number >= self._block_count:
            return self._column("tail")[block_offset:] if number == self._block_count else b""
        return objects.get(self._key(number))[block_offset:]

    def read_from(self, offset: int) -> Iterator[bytes]:
        """Yield the bytes from `offset` to the stream's size as last loaded."""
        while data := self.read(offset):
            offset += len(data)
            yield data

    @property
    def _block_count(self) -> int:
        return max(self.size - HEAD_BYTES, 0) // BLOCK_BYTES

    def _key(self, number: int) -> str:
        return f"{KEY_PREFIX}/{self.run.pk}/{self.name}-{number}"

    def _column(self, part: str) -> bytes:
        return bytes(getattr(self.run, f"{self.name}_{part}"))


def streams(run: Run) -> list[Stream]:
    return [Stream(run, "stdout"), Stream(run, "stderr")]


def store(blocks: Blocks) -> None:
    """Put the blocks in object storage. Call it before the commit, with the run's row locked.

    That way no reader sees a size that includes a missing or partial block.
    """
    for key, block in blocks.items():
        objects.put(key, block)


def delete(run_ids: list[str]) -> None:
    """Delete these runs' output from object storage, and take it off their projects' totals."""
    sizes = (
        Run.objects.filter(pk__in=run_ids)
        .values_list("project")
        .annotate(size=Sum(F("stdout_bytes") + F("stderr_bytes") + F("results_bytes")))
    )
    for run_id in run_ids:
        objects.delete_folder(f"{KEY_PREFIX}/{run_id}")
    for project_id, size_bytes in sizes:
        RunOutputTotal.add(project_id, -size_bytes)
