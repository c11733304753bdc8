"""Connects a run's stdin, stdout and stderr to those of this process."""

import codecs
import errno
import os
import select
import sys
import threading
import time
from collections.abc import Iterable
from contextlib import suppress
from queue import SimpleQueue
from typing import TextIO

from kimo.cli import text
from kimo.cli.client import RETRY_S, Api
from kimo.cli.errors import Failure, Outage, Refusal, of_os

STDIN_PIECE_BYTES = 2 * 2**20
# How long input is gathered for one request, so that a fast writer does not cost a request for each line.
GATHER_S = 0.02


def relay(api: Api, run_id: str, *, follow: bool = True, as_log: bool = False) -> None:
    """Byte for byte, unless it is a log and goes to a terminal. Trouble with either stream ends both."""
    endings: SimpleQueue[Exception | None] = SimpleQueue()

    def carry(name: str, stream: TextIO) -> None:
        try:
            pieces = (api.follow if follow else api.stream)(f"runs/{run_id}/{name}")
            if as_log and stream.isatty():
                parts = codecs.iterdecode(pieces, "utf-8", "replace")
                pieces = (text.printable_log(part).encode() for part in parts)
            pour(pieces, stream)
        except Exception as trouble:
            endings.put(trouble)
        else:
            endings.put(None)

    streams = {"stdout": sys.stdout, "stderr": sys.stderr}
    for name, stream in streams.items():
        threading.Thread(target=carry, args=[name, stream], daemon=True).start()
    for _ in streams:
        if trouble := endings.get():
            raise trouble


def pour(pieces: Iterable[bytes], stream: TextIO) -> None:
    """Past the stream's own buffer, whose lock no thread may hold when the process ends."""
    with open(stream.fileno(), "wb", closefd=False) as sink:
        for piece in pieces:
            sink.write(piece)
            sink.flush()


def send_stdin(api: Api, run_path: str, failures: list[Failure]) -> None:
    """Send all of standard input to the run. If that fails, add the error to `failures` and cancel the run.

    Each piece is a request of its own, which can be repeated, and which no proxy that buffers can hold back.
    """
    try:
        has_ended = False
        while not has_ended:
            piece, has_ended = _read_stdin()
            _put_stdin(api, run_path, piece, close=has_ended)
    except (Failure, OSError) as error:
        if isinstance(error, Refusal) and error.status == 409:  # The command has ended, or closed its input.
            return
        failures.append(of_os(error) if isinstance(error, OSError) else error)
        with suppress(Failure):
            api.patiently(lambda: api.call("DELETE", run_path))


def _read_stdin() -> tuple[bytes, bool]:
    """Wait for standard input, and return what comes within GATHER_S, and whether it has ended."""
    select.select([sys.stdin], [], [])
    data, deadline = bytearray(), time.monotonic() + GATHER_S
    while (
        len(data) < STDIN_PIECE_BYTES
        and select.select([sys.stdin], [], [], max(deadline - time.monotonic(), 0))[0]
    ):
        try:
            chunk = os.read(sys.stdin.fileno(), STDIN_PIECE_BYTES - len(data))
        except OSError as error:
            if error.errno != errno.EBADF:  # nohup leaves it open, but not for reading.
                raise
            chunk = b""
        if not chunk:
            return bytes(data), True
        data += chunk
    return bytes(data), False


def _put_stdin(api: Api, run_path: str, piece: bytes, close: bool) -> None:
    """Send one piece exactly once, retrying for as long as the run is queued or a proxy times out.

    The thread that follows the run's output ends the process if Kimo stays away.
    """
    options = {"idempotency_key": os.urandom(16).hex(), "timeout_s": None}
    while True:
        with (
            suppress(Outage),
            api.open("PUT", f"{run_path}/stdin", {"close": close}, piece, **options) as answer,
        ):
            answer.read()
            return
        time.sleep(RETRY_S)
