"""The protocol between Kimo and a guest, version 1. Guests of earlier releases still speak it in old pods.

Pod addresses are reused, so each side proves that it has the pod's token before any request is sent:

    Kimo:   GREETING, a nonce
    guest:  its proof, a nonce
    Kimo:   its proof, and a request

A request or a reply is a frame: two lengths, a JSON header, and raw data.

A tree of files, in either direction, is a series of frames, of which the last has `is_last`. Their `entries`
are in depth-first order, by name within a folder. Their data is the files' contents, concatenated, and never
comes before its entry. The holes of a sparse file are listed in its entry, and are not sent.
"""

import hmac
import json
import struct
from typing import Any

GREETING = b"KIMO1"
NONCE_BYTES = 16
PROOF_BYTES = 32
LENGTHS = struct.Struct(">II")
MAX_HEADER_BYTES = 2 * 2**20
MAX_DATA_BYTES = 2 * 2**20
CHUNK_BYTES = 2**18
TREE_HEADER_BYTES = 2**17
TREE_CHUNK_BYTES = 2**20
HARD_LINK = "twin"  # The type of a tree entry that is a further name for an earlier file.
MAX_DEPTH = 512
MAX_HOLES = 1024
# A listener that reads nothing for this long is disconnected, so that it stops blocking its process.
LISTENER_TIMEOUT_S = 30
# The root of a file call that may reach any path in the pod.
ANYWHERE = "ANYWHERE"

JsonObject = dict[str, Any]


class CallError(Exception):
    """An error reply. Its code is invalid, or one of `channel.ERROR_CLASSES` on Kimo's side."""

    def __init__(self, code: str, message: str) -> None:
        super().__init__(message)
        self.code = code


def compute_proof(token: str, side: bytes, nonce: bytes) -> bytes:
    """Return the HMAC of the peer's nonce with which `side` proves that it has the pod's token."""
    return hmac.digest(token.encode(), side + nonce, "sha256")


def encode_frame(header: JsonObject, data: bytes | bytearray = b"") -> bytes:
    """Return a frame's bytes: the two lengths, the header as JSON, and the data."""
    text = json.dumps(header).encode()
    return LENGTHS.pack(len(text), len(data)) + text + data


def decode_lengths(prefix: bytes) -> tuple[int, int]:
    """Return the lengths of a frame's header and data. Raises ConnectionError if either is too large."""
    header_bytes, data_bytes = LENGTHS.unpack(prefix)
    if header_bytes > MAX_HEADER_BYTES or data_bytes > MAX_DATA_BYTES:
        raise ConnectionError("a frame is too large")
    return header_bytes, data_bytes
