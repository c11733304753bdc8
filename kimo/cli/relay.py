"""A run's output, on this process's own two streams."""

import codecs
import sys
import threading
from collections.abc import Iterable
from queue import SimpleQueue
from typing import TextIO

from kimo.cli import text
from kimo.cli.client import Api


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
