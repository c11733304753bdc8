"""What a server needs of a kernel, and the reply through which a kernel sends a cell's output."""

from __future__ import annotations

import json
import socket
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, Protocol

from . import frames

TICK_S = 0.1


class CellReply:
    """Sends a cell's output to its client, up to the limits. Once the client is gone, it sends nothing."""

    def __init__(self, connection: socket.socket) -> None:
        self._connection, self._is_capped = connection, False
        self._stdout_left, self._results_left = frames.MAX_STDOUT_BYTES, frames.MAX_RESULTS_BYTES
        self._result_count = 0

    def send(self, data: bytes) -> None:
        with suppress(OSError):
            self._connection.sendall(data)

    def stdout(self, data: bytes) -> None:
        if kept := data[: max(self._stdout_left, 0)]:
            self.send(encoded := frames.encode(frames.STDOUT, kept))
            self._stdout_left -= len(encoded)
        if len(kept) < len(data):
            self._mark_capped()

    def stderr(self, data: bytes) -> None:
        self.send(frames.encode(frames.STDERR, data))

    def count(self, number: int) -> None:
        self.send(frames.encode(frames.COUNT, str(number).encode()))

    def exception(self, name: str, value: str, traceback: str = "") -> None:
        self.send(frames.encode_exception(name, value, traceback))

    def result(self, bundle: dict[str, Any], *, is_main: bool) -> None:
        """Send a MIME bundle. If it is too large, leave out its largest forms, or else all of it."""
        self._result_count += 1
        forms = sorted(bundle, key=lambda name: len(json.dumps(bundle[name])))
        while forms and self._result_count <= frames.MAX_RESULTS:
            data = {name: value for name, value in bundle.items() if name in forms}
            line = _to_json({"format": frames.RESULT_FORMAT, "data": data, "is_main": is_main}) + b"\n"
            if len(line) <= self._results_left:
                self._results_left -= len(line)
                self.send(frames.encode(frames.RESULTS, line))
                break
            forms.pop()
        if len(forms) < len(bundle) or self._result_count > frames.MAX_RESULTS:
            self._mark_capped()

    def _mark_capped(self) -> None:
        if not self._is_capped:
            self._is_capped = True
            self.send(frames.encode(frames.CAPPED))


class Kernel(Protocol):
    def run(self, code: str, env: dict[str, str], reply: CellReply) -> Iterator[None]:
        """Run a cell with these further variables, yielding at least every TICK_S until it has ended.

        Raises KernelError if the kernel dies.
        """

    def interrupt(self) -> None:
        """Ask the cell that is running to stop, as Ctrl-C does."""

    def discard_output(self) -> None:
        """Throw away what background work has written since the last cell."""

    def is_alive(self) -> bool: ...

    def kill(self) -> None: ...


def died(exit_code: int) -> frames.KernelError:
    """Return the error for a kernel that has ended with that code, which is negative for a signal."""
    cause = f"was killed by signal {-exit_code}" if exit_code < 0 else f"exited with code {exit_code}"
    hint = ", as happens when memory runs out" if exit_code == -9 else ""
    message = f"The kernel {cause}{hint}. Its variables are lost, and the next run gets a new kernel."
    return frames.KernelError(frames.DIED, message)


def _to_json(value: Any) -> bytes:
    """Return the value as strict JSON, with null for NaN and the infinities."""
    try:
        text = json.dumps(value, ensure_ascii=False, allow_nan=False, separators=(",", ":"))
    except ValueError:
        return _to_json(json.loads(json.dumps(value), parse_constant=lambda _: None))
    return frames.to_utf8(text)
