"""Reads what a cell has sent. A workload can forge all of it, so nothing here raises or is unbounded."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from environments.interpreter.program import frames

MAX_DEPTH = 64
# Decoded, an empty list or object takes twenty times the memory of its JSON.
MAX_CONTAINERS = 500_000
UNREADABLE = "(This result is not valid JSON, or has too many parts.)"
KINDS = (frames.STDOUT, frames.RESULTS, frames.COUNT, frames.EXCEPTION, frames.CAPPED)


class CellException(Struct):
    name: Annotated[str, Meta(max_length=200)]
    value: str
    traceback: str


class CellResult(Struct):
    format: Literal[1]
    data: dict[str, Any]
    """A Jupyter MIME bundle."""
    is_main: bool
    """Whether it is the value of the cell's last expression, and not something that the cell displayed."""


@dataclass
class CellOutput:
    size: int = 0
    """How many bytes of frames this was read from."""
    stdout: bytearray = field(default_factory=bytearray)
    results: bytearray = field(default_factory=bytearray)
    execution_count: int | None = None
    exception: dict[str, str] | None = None
    is_capped: bool = False


def read_frames(data: bytes) -> CellOutput:
    """Return what the whole frames at the start of the data hold. Data that is no frame counts as stdout."""
    found = CellOutput()
    while found.size < len(data):
        header = data[found.size : (start := found.size + frames.HEADER.size)]
        kind, length = frames.HEADER.unpack(header.ljust(frames.HEADER.size, b"\0"))
        if kind not in KINDS or length > frames.MAX_FRAME_BYTES:
            kind, start, length = frames.STDOUT, found.size, len(data) - found.size
        if start + length > len(data):
            break
        _add_frame(found, kind, data[start : start + length])
        found.size = start + length
    return found


def _add_frame(found: CellOutput, kind: bytes, content: bytes) -> None:
    if kind == frames.STDOUT:
        found.stdout += content
    elif kind == frames.RESULTS:
        found.results += content
    elif kind == frames.CAPPED:
        found.is_capped = True
    elif kind == frames.COUNT and content.isdigit() and len(content) < 10:
        found.execution_count = int(content)
    elif kind == frames.EXCEPTION:
        with suppress(msgspec.DecodeError, ValueError, RecursionError):
            texts = msgspec.structs.asdict(msgspec.json.decode(content, type=CellException))
            found.exception = {name: text.replace("\0", "\ufffd") for name, text in texts.items()}


class ResultReader:
    """Turns the stream of a run's results into objects, as its bytes arrive."""

    def __init__(self) -> None:
        self._rest = b""
        self._results_left, self._containers_left = frames.MAX_RESULTS, MAX_CONTAINERS

    def feed(self, data: bytes) -> Iterator[CellResult]:
        """Yield each result that these further bytes complete."""
        *lines, self._rest = (self._rest + data).split(b"\n", self._results_left)
        self._results_left -= len(lines)
        for line in lines:
            yield self._decode(line) or CellResult(1, {"text/plain": UNREADABLE}, is_main=False)

    def _decode(self, line: bytes) -> CellResult | None:
        if (containers := line.count(b"[") + line.count(b"{")) > self._containers_left:
            return None
        self._containers_left -= containers
        with suppress(msgspec.DecodeError, ValueError, RecursionError):
            result = msgspec.json.decode(line, type=CellResult)
            return result if _is_shallow(result.data) else None
        return None


def _is_shallow(value: Any) -> bool:
    """Return whether the value is nested no deeper than MAX_DEPTH, so that any encoder can write it."""
    level = [value]
    for _ in range(MAX_DEPTH):
        children = (each.values() if isinstance(each, dict) else each for each in level)
        if not (level := [each for group in children for each in group if isinstance(each, dict | list)]):
            return True
    return False
