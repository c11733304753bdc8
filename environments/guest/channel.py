"""Kimo's end of a connection to a guest, which carries the frames of one call."""

import asyncio
import hmac
import os
import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import TypeVar

import msgspec

from environments.guest.program import wire
from environments.guest.replies import StatusReply
from kimo.core.errors import Invalid, InvalidTransition, KimoError, NotFound, TooLarge, Unavailable

T = TypeVar("T")
MAX_MESSAGE_CHARS = 300


class Unreachable(Unavailable):
    """No guest with the pod's token has answered, or it is busy. The call may still have taken effect."""

    code = "guest_unavailable"
    retry_after_s = 1


class UnknownProcess(NotFound):
    """The guest has no process with that id, or is not the guest that the call was meant for."""


class FolderExists(InvalidTransition):
    """The folder to be made is already there."""


class OnlyOneUser(Invalid):
    """Another user was asked for, and the guest cannot act as any but its own."""


ERROR_CLASSES: dict[str, type[KimoError]] = {
    "not_found": NotFound,
    "conflict": InvalidTransition,
    "exists": FolderExists,
    "full": TooLarge,
    "unknown_process": UnknownProcess,
    "busy": Unreachable,
    "one_user": OnlyOneUser,
}


class GuestChannel:
    _reader: asyncio.StreamReader
    _writer: asyncio.StreamWriter | None = None
    received_bytes = 0

    def __init__(self, timeout_s: float) -> None:
        self.timeout_s = timeout_s

    async def open(self, host: str, port: int, *tokens: str) -> None:
        """Connect and do the handshake. Raises Unreachable unless the peer proves that it has a token."""
        our_nonce = os.urandom(wire.NONCE_BYTES)
        async with self._translate_errors():
            self._reader, self._writer = await asyncio.open_connection(host, port, limit=wire.CHUNK_BYTES)
            self._writer.write(wire.GREETING + our_nonce)
            proof = await self._reader.readexactly(wire.PROOF_BYTES)
            proofs = ((each, wire.compute_proof(each, b"guest", our_nonce)) for each in tokens)
            if not (
                token := next((each for each, right in proofs if hmac.compare_digest(proof, right)), None)
            ):
                raise ConnectionError("something else is at its address")
            their_nonce = await self._reader.readexactly(wire.NONCE_BYTES)
            self._writer.write(wire.compute_proof(token, b"kimo", their_nonce))

    async def send(self, header: wire.JsonObject, data: bytes = b"") -> None:
        assert self._writer
        async with self._translate_errors():
            self._writer.write(wire.encode_frame(header, data))
            await self._writer.drain()

    async def receive(self, reply_type: type[T], wait_s: float = 0) -> tuple[T, bytes]:
        """Return the next frame's header as `reply_type`, and its data, allowing `wait_s` past the timeout.

        Raises the KimoError for an error reply, and Unreachable for a late or malformed one.
        """
        async with self._translate_errors(wait_s):
            sizes = wire.decode_lengths(await self._reader.readexactly(wire.LENGTHS.size))
            header, data = [await self._reader.readexactly(size) for size in sizes]
            self.received_bytes += sum(sizes)
            if (status := msgspec.json.decode(header, type=StatusReply)).error:
                raise ERROR_CLASSES.get(status.error, Invalid)(sanitize(status.message))
            return msgspec.json.decode(header, type=reply_type), data

    def duplicate_socket(self) -> socket.socket:
        """Return a copy of the socket that outlasts `close`, for a call that goes on in raw bytes."""
        assert self._writer
        return self._writer.get_extra_info("socket").dup()

    def close(self) -> None:
        if self._writer:
            self._writer.transport.abort()

    @asynccontextmanager
    async def _translate_errors(self, wait_s: float = 0) -> AsyncIterator[None]:
        """Limit the block to the timeout plus `wait_s`. Raise Unreachable for I/O and decoding errors."""
        try:
            async with asyncio.timeout(self.timeout_s + wait_s):
                yield
        except (OSError, EOFError, ValueError, RecursionError, msgspec.DecodeError) as error:
            causes = {TimeoutError: "it is silent", asyncio.IncompleteReadError: "it hung up"}
            cause = causes.get(type(error)) or sanitize(str(error))
            raise Unreachable(f"The guest in the pod does not answer: {cause}.") from None


def sanitize(text: str) -> str:
    """Return untrusted text, shortened and with unprintable characters blanked, safe to store and show."""
    return "".join(each if each.isprintable() else " " for each in text[:MAX_MESSAGE_CHARS]).strip()
