"""Where a run's output is kept.

Of each stream, the first 64 KiB are in the run's row. The rest is in object storage, in whole blocks at
`runs/v1/<run>/<stream>-<number>`, and what does not yet fill a block is in the row again.
"""

import codecs
from dataclasses import dataclass

from environments.runs.models import Run
from kimo.core.db.state_machine import Columns
from kimo.core.storage import objects

LAYOUT = "runs/v1"
NAMES = ("stdout", "stderr")
CAP_BYTES = 16 * 2**20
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
        """Of its head, without a last character that is cut in half."""
        decoder = codecs.getincrementaldecoder("utf-8")("replace")
        return decoder.decode(self._column("head"), final=self.size <= HEAD_BYTES)

    def refresh(self) -> None:
        self.run.refresh_from_db(
            fields=["state", *(f"{self.name}_{part}" for part in ("head", "tail", "bytes"))]
        )

    def with_more(self, data: bytes) -> tuple[Columns, Blocks]:
        """What to write so that it has this as well."""
        if not (data := data[: CAP_BYTES - self.size]):
            return {}, {}
        columns: Columns = {f"{self.name}_bytes": self.size + len(data)}
        if room := max(HEAD_BYTES - self.size, 0):
            columns[f"{self.name}_head"] = self._column("head") + data[:room]
        rest = self._column("tail") + data[room:]
        whole = len(rest) // BLOCK_BYTES
        columns[f"{self.name}_tail"] = rest[whole * BLOCK_BYTES :]
        return columns, {
            self._key(self._blocks + n): rest[n * BLOCK_BYTES :][:BLOCK_BYTES] for n in range(whole)
        }

    def read(self, offset: int) -> bytes:
        """From there to the end of the head, a block or the tail."""
        if offset < HEAD_BYTES:
            return self._column("head")[offset:]
        number, inside = divmod(offset - HEAD_BYTES, BLOCK_BYTES)
        if number >= self._blocks:
            return self._column("tail")[inside:] if number == self._blocks else b""
        return objects.get(self._key(number))[inside:]

    @property
    def _blocks(self) -> int:
        return max(self.size - HEAD_BYTES, 0) // BLOCK_BYTES

    def _key(self, number: int) -> str:
        return f"{LAYOUT}/{self.run.pk}/{self.name}-{number}"

    def _column(self, part: str) -> bytes:
        return bytes(getattr(self.run, f"{self.name}_{part}"))


def streams(run: Run) -> list[Stream]:
    return [Stream(run, name) for name in NAMES]


def store(blocks: Blocks) -> None:
    """With the run's row held, and before the commit, so that no reader meets half a block."""
    for key, block in blocks.items():
        objects.put(key, block)


def remove(run_id: str) -> None:
    objects.delete_folder(f"{LAYOUT}/{run_id}")
