"""What is said on the guest's port. Version 1.

Addresses are reused, so each side proves that it has the pod's token before the other says anything:

    Kimo:   GREETING, a nonce
    guest:  its proof, a nonce
    Kimo:   its proof, and a request

A request or an answer is a frame: two lengths, a JSON object, and raw bytes.

A tree, in either direction, is a row of frames, of which the last has `is_last`. Their `entries` go depth
first, and by name within a folder. Their bytes are the contents of the files, one after another, and never
come before the entry that announces them. The holes of a sparse file are listed in its entry, and not sent.
"""

import hmac
import json
import struct
from typing import Any

GREETING = b"KIMO1"
NONCE_BYTES = 16
PROOF_BYTES = 32
LENGTHS = struct.Struct(">II")
MAX_HEAD_BYTES = 2 * 2**20
MAX_DATA_BYTES = 2 * 2**20
PIECE_BYTES = 2**18
TREE_HEAD_BYTES = 2**17
TREE_PIECE_BYTES = 2**20
MAX_DEPTH = 512
MAX_HOLES = 1024
# A listener that takes nothing for this long is dropped, so that its process can go on.
LISTENER_SILENCE_S = 30
ANYWHERE = "ANYWHERE"

Head = dict[str, Any]


class Refusal(Exception):
    """With one of these codes: invalid, not_found, conflict, exists, full, busy, unknown_process."""

    def __init__(self, code: str, message: str) -> None:
        super().__init__(message)
        self.code = code


def proof(token: str, side: bytes, nonce: bytes) -> bytes:
    return hmac.digest(token.encode(), side + nonce, "sha256")


def frame(head: Head, data: bytes | bytearray = b"") -> bytes:
    text = json.dumps(head).encode()
    return LENGTHS.pack(len(text), len(data)) + text + data


def lengths(prefix: bytes) -> tuple[int, int]:
    head, data = LENGTHS.unpack(prefix)
    if head > MAX_HEAD_BYTES or data > MAX_DATA_BYTES:
        raise ConnectionError("a frame is too large")
    return head, data
