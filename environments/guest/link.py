"""Kimo's end of a connection to a guest."""

import asyncio
import hmac
import os
import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import TypeVar

import msgspec

from environments.guest.answers import Answer
from environments.guest.program import wire
from kimo.core.errors import Invalid, InvalidTransition, KimoError, NotFound, TooLarge, Unavailable

T = TypeVar("T")
MAX_MESSAGE = 300


class Unreachable(Unavailable):
    """No guest with the pod's token answered. What was asked may have been done all the same."""

    code = "guest_unavailable"
    retry_after_s = 1


class UnknownProcess(NotFound):
    pass


class Exists(InvalidTransition):
    pass


REFUSALS: dict[str, type[KimoError]] = {
    "not_found": NotFound,
    "conflict": InvalidTransition,
    "exists": Exists,
    "full": TooLarge,
    "unknown_process": UnknownProcess,
    "busy": Unreachable,
}


class Link:
    _reader: asyncio.StreamReader
    _writer: asyncio.StreamWriter | None = None
    received_bytes = 0

    def __init__(self, patience_s: float) -> None:
        self.patience_s = patience_s

    async def open(self, host: str, port: int, token: str) -> None:
        ours = os.urandom(wire.NONCE_BYTES)
        async with self._patiently():
            self._reader, self._writer = await asyncio.open_connection(host, port, limit=wire.PIECE_BYTES)
            self._writer.write(wire.GREETING + ours)
            proof = await self._reader.readexactly(wire.PROOF_BYTES)
            if not hmac.compare_digest(proof, wire.proof(token, b"guest", ours)):
                raise ConnectionError("something else is at its address")
            self._writer.write(wire.proof(token, b"kimo", await self._reader.readexactly(wire.NONCE_BYTES)))

    async def send(self, head: wire.Head, data: bytes = b"") -> None:
        assert self._writer
        async with self._patiently():
            self._writer.write(wire.frame(head, data))
            await self._writer.drain()

    async def receive(self, shape: type[T], wait_s: float = 0) -> tuple[T, bytes]:
        async with self._patiently(wait_s):
            sizes = wire.lengths(await self._reader.readexactly(wire.LENGTHS.size))
            head, data = [await self._reader.readexactly(size) for size in sizes]
            self.received_bytes += sum(sizes)
            if (answer := msgspec.json.decode(head, type=Answer)).error:
                raise REFUSALS.get(answer.error, Invalid)(plain(answer.message))
            return msgspec.json.decode(head, type=shape), data

    def unframed(self) -> socket.socket:
        """For a call that goes on in bare bytes. It outlasts `close`."""
        assert self._writer
        return self._writer.get_extra_info("socket").dup()

    def close(self) -> None:
        if self._writer:
            self._writer.transport.abort()

    @asynccontextmanager
    async def _patiently(self, wait_s: float = 0) -> AsyncIterator[None]:
        try:
            async with asyncio.timeout(self.patience_s + wait_s):
                yield
        except (OSError, EOFError, ValueError, RecursionError, msgspec.DecodeError) as error:
            cause = {TimeoutError: "it is silent", asyncio.IncompleteReadError: "it hung up"}.get(type(error))
            raise Unreachable(
                f"The guest in the pod does not answer: {cause or plain(str(error))}."
            ) from None


def plain(text: str) -> str:
    """A guest's words, fit to store and to show."""
    return "".join(each if each.isprintable() else " " for each in text[:MAX_MESSAGE]).strip()
