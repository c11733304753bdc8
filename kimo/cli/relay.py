"""Connects a run's stdin, stdout and stderr to those of this process."""

import codecs
import errno
import os
import select
import sys
import threading
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from queue import SimpleQueue
from typing import TextIO

from kimo.cli import text
from kimo.cli.client import RETRY_INTERVAL_S, Api
from kimo.cli.errors import ApiResponseError, CliError, OutageError, to_cli_error

STDIN_CHUNK_BYTES = 2 * 2**20
# How long input is gathered for one request, so that a fast writer does not cost a request for each line.
GATHER_S = 0.02


def relay_output(api: Api, run_path: str, *, follow: bool = True, as_log: bool = False) -> None:
    """Copy a run's stdout and stderr to this process's, and raise the first error of either stream.

    The bytes are unchanged, except that `as_log` escapes control characters for a terminal.
    """
    results: SimpleQueue[Exception | None] = SimpleQueue()

    def copy_stream(path: str, stream: TextIO) -> None:
        """Copy the output at `path` to the stream, and then put the exception, or None, in `results`."""
        try:
            chunks = api.follow_output(path) if follow else api.stream(path)
            if as_log and stream.isatty():
                parts = codecs.iterdecode(chunks, "utf-8", "replace")
                chunks = (text.escape_log(part).encode() for part in parts)
            write_unbuffered(chunks, stream)
            results.put(None)
        except Exception as error:
            results.put(error)

    streams = {"stdout": sys.stdout, "stderr": sys.stderr}
    for name, stream in streams.items():
        start_thread(copy_stream, f"{run_path}/{name}", stream)
    for _ in streams:
        if error := results.get():
            raise error


def start_thread(function: Callable[..., object], *args: object) -> None:
    """Call the function with these arguments on a new daemon thread."""
    threading.Thread(target=function, args=args, daemon=True).start()


def write_unbuffered(chunks: Iterable[bytes], stream: TextIO) -> None:
    """Write each chunk to the stream's descriptor at once.

    This bypasses the stream's own buffer, whose lock a daemon thread must not hold when Python exits.
    """
    with open(stream.fileno(), "wb", closefd=False) as file:
        for chunk in chunks:
            file.write(chunk)
            file.flush()


def send_stdin(api: Api, run_path: str, errors: list[CliError]) -> None:
    """Send all of standard input to the run. If that fails, add the error to `errors` and cancel the run.

    Each chunk is a request of its own, which can be repeated, and which a buffering proxy cannot delay.
    """
    try:
        is_eof = False
        while not is_eof:
            chunk, is_eof = _read_stdin()
            _put_stdin(api, f"{run_path}/stdin", chunk, close=is_eof)
    except (CliError, OSError) as error:
        if isinstance(error, ApiResponseError) and error.status == 409:
            return  # The command has ended, or closed its input.
        errors.append(to_cli_error(error))
        with suppress(CliError):
            api.call_with_retry("DELETE", run_path)


def _read_stdin() -> tuple[bytes, bool]:
    """Wait for standard input, and return what arrives within GATHER_S, and whether the input has ended."""
    select.select([sys.stdin], [], [])
    data, deadline = bytearray(), time.monotonic() + GATHER_S
    while len(data) < STDIN_CHUNK_BYTES:
        if not select.select([sys.stdin], [], [], max(deadline - time.monotonic(), 0))[0]:
            break
        try:
            chunk = os.read(sys.stdin.fileno(), STDIN_CHUNK_BYTES - len(data))
        except OSError as error:
            if error.errno != errno.EBADF:  # nohup leaves standard input open, but not for reading.
                raise
            chunk = b""
        if not chunk:
            return bytes(data), True
        data += chunk
    return bytes(data), False


def _put_stdin(api: Api, path: str, chunk: bytes, close: bool) -> None:
    """PUT one chunk of stdin exactly once, retrying while the run is queued or a proxy times out.

    This has no deadline: the thread that follows the run's output ends the process after a long outage.
    """
    options = {"headers": {"Idempotency-Key": os.urandom(16).hex()}, "timeout_s": None}
    while True:
        with suppress(OutageError), api.open("PUT", path, {"close": close}, chunk, **options) as response:
            response.read()
            return
        time.sleep(RETRY_INTERVAL_S)
