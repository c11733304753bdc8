"""A run's output, byte for byte, on this process's own two streams."""

import sys
import threading
from collections.abc import Iterable
from contextlib import suppress
from typing import TextIO

from kimo.cli.client import Api
from kimo.cli.errors import Failure


def relay(api: Api, run_id: str, *, follow: bool = True) -> None:
    read = api.follow if follow else api.stream

    def relay_errors() -> None:
        with suppress(Failure, OSError):  # The other stream meets the same trouble, and reports it.
            pour(read(f"runs/{run_id}/stderr"), sys.stderr)

    errors = threading.Thread(target=relay_errors, daemon=True)
    errors.start()
    pour(read(f"runs/{run_id}/stdout"), sys.stdout)
    errors.join()


def pour(pieces: Iterable[bytes], stream: TextIO) -> None:
    """Unbuffered, so that it shows at once, and no thread holds the stream's lock when the process ends."""
    with open(stream.fileno(), "wb", closefd=False) as sink:
        for piece in pieces:
            sink.write(piece)
            sink.flush()
