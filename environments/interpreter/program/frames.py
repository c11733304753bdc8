"""The frames in which a cell's output travels from its server to its client, and from there to Kimo.

A frame is a kind, a length and that much data. The client writes STDERR to its own standard error, stops at
END, and writes all other frames to its standard output, of which the guest keeps 16 MiB.
"""

from __future__ import annotations

import json
import struct

HEADER = struct.Struct(">cI")
STDOUT, STDERR, RESULTS, COUNT, EXCEPTION, CAPPED, END = (bytes([number]) for number in range(1, 8))
MAX_FRAME_BYTES = 2**18
MAX_STDOUT_BYTES = 5 * 2**20
MAX_RESULTS_BYTES = 10 * 2**20
MAX_RESULTS = 1000
# RESULTS are lines of JSON. Each has this `format`, a MIME bundle as `data`, and `is_main`.
RESULT_FORMAT = 1
TABLE_TYPE = "application/vnd.kimo.table+json"
CHART_TYPE = "application/vnd.e2b.chart+json"
# The names of the exceptions that no cell has raised.
UNAVAILABLE, DIED = "KernelUnavailable", "KernelDied"


class KernelError(Exception):
    """A cell could not be run to its end. `name` is UNAVAILABLE or DIED."""

    def __init__(self, name: str, message: str) -> None:
        super().__init__(message)
        self.name = name


def encode(kind: bytes, data: bytes = b"") -> bytes:
    """Return the data as one frame, or as several if it is long."""
    parts = (data[start : start + MAX_FRAME_BYTES] for start in range(0, len(data) or 1, MAX_FRAME_BYTES))
    return b"".join(HEADER.pack(kind, len(part)) + part for part in parts)


def encode_exception(name: str, value: str, traceback: str = "") -> bytes:
    """Return the frame for an exception, whose texts are shortened so that one frame holds them."""
    if len(traceback) > 30_000:
        traceback = f"{traceback[:15_000]}\n...\n{traceback[-15_000:]}"
    fields = {"name": name[:200], "value": value[:10_000], "traceback": traceback}
    return encode(EXCEPTION, to_utf8(json.dumps(fields, ensure_ascii=False)))


def to_utf8(text: str) -> bytes:
    """Return the text as UTF-8, with a question mark for each lone surrogate."""
    return text.encode(errors="replace")
