"""The guest's end of a connection."""

import hmac
import itertools
import json
import os
import socket
from collections.abc import Iterable

from . import wire

GREETING_S = 10
SILENCE_S = 3600


class Link:
    def __init__(self, connection: socket.socket) -> None:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._connection = connection

    def admit(self, token: str) -> None:
        self._connection.settimeout(GREETING_S)
        if self._read(len(wire.GREETING)) != wire.GREETING:
            raise ConnectionError("not Kimo")
        theirs, ours = self._read(wire.NONCE_BYTES), os.urandom(wire.NONCE_BYTES)
        self._connection.sendall(wire.proof(token, b"guest", theirs) + ours)
        if not hmac.compare_digest(self._read(wire.PROOF_BYTES), wire.proof(token, b"kimo", ours)):
            raise ConnectionError("not this pod's token")
        self._connection.settimeout(SILENCE_S)

    def wait_at_most(self, seconds: float) -> None:
        self._connection.settimeout(seconds)

    def unframed(self) -> socket.socket:
        """For a call that goes on in bare bytes."""
        return self._connection

    def receive(self) -> tuple[wire.Head, bytes]:
        head, data = wire.lengths(self._read(wire.LENGTHS.size))
        return json.loads(self._read(head)), self._read(data)

    def send(self, head: wire.Head, data: bytes | bytearray = b"") -> None:
        self._connection.sendall(wire.frame(head, data))

    def send_list(self, name: str, items: Iterable[wire.Head], per_frame: int = 50) -> None:
        """In as many frames as it takes. An empty one ends them."""
        unsent = iter(items)
        while batch := list(itertools.islice(unsent, per_frame)):
            self.send({name: batch})
        self.send({name: []})

    def _read(self, size: int) -> bytes:
        pieces = []
        while size:
            if not (piece := self._connection.recv(size)):
                raise ConnectionError("hung up")
            pieces.append(piece)
            size -= len(piece)
        return b"".join(pieces)
