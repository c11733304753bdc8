"""The guest's end of a connection from Kimo, which carries the frames of one call."""

import hmac
import itertools
import json
import os
import select
import socket
from collections.abc import Iterable

from . import wire

HANDSHAKE_TIMEOUT_S = 10
IDLE_TIMEOUT_S = 3600


class Channel:
    def __init__(self, connection: socket.socket) -> None:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.socket = connection

    def authenticate(self, token: str) -> None:
        """Do the handshake. Raises ConnectionError unless the peer proves that it has the pod's token."""
        self.socket.settimeout(HANDSHAKE_TIMEOUT_S)
        if self._read_exactly(len(wire.GREETING)) != wire.GREETING:
            raise ConnectionError("not Kimo")
        their_nonce, our_nonce = self._read_exactly(wire.NONCE_BYTES), os.urandom(wire.NONCE_BYTES)
        self.socket.sendall(wire.compute_proof(token, b"guest", their_nonce) + our_nonce)
        expected = wire.compute_proof(token, b"kimo", our_nonce)
        if not hmac.compare_digest(self._read_exactly(wire.PROOF_BYTES), expected):
            raise ConnectionError("not this pod's token")
        self.socket.settimeout(IDLE_TIMEOUT_S)

    def receive(self) -> tuple[wire.JsonObject, bytes]:
        header_bytes, data_bytes = wire.decode_lengths(self._read_exactly(wire.LENGTHS.size))
        return json.loads(self._read_exactly(header_bytes)), self._read_exactly(data_bytes)

    def send(self, header: wire.JsonObject, data: bytes | bytearray = b"") -> None:
        self.socket.sendall(wire.encode_frame(header, data))

    def send_list(self, key: str, items: Iterable[wire.JsonObject], per_frame: int = 50) -> None:
        """Send the items in batches under `key`, and then an empty batch to mark the end."""
        unsent = iter(items)
        while batch := list(itertools.islice(unsent, per_frame)):
            self.send({key: batch})
        self.send({key: []})

    def check_connected(self) -> None:
        """Raise ConnectionError if Kimo has closed the connection, in a call whose request is one frame."""
        poll = select.poll()
        poll.register(self.socket, select.POLLIN)
        if poll.poll(0):
            raise ConnectionError("hung up")

    def _read_exactly(self, size: int) -> bytes:
        """Read `size` bytes. Raises ConnectionError if the peer closes the connection first."""
        chunks = []
        while size:
            if not (chunk := self.socket.recv(size)):
                raise ConnectionError("hung up")
            chunks.append(chunk)
            size -= len(chunk)
        return b"".join(chunks)
