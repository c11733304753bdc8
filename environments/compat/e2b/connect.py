"""The Connect protocol, with JSON as its codec: https://connectrpc.com/docs/protocol.

A procedure is a function of a `Call`. If it is a generator, its answer is a stream.
"""

import asyncio
import struct
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Mapping
from contextlib import aclosing, suppress
from dataclasses import dataclass
from typing import Any, TypeVar

import msgspec
from django.http import HttpResponse, HttpResponseBase, JsonResponse

from environments.guest.link import Exists
from environments.kinds.sandboxes.models import Session
from environments.runs import connections
from kimo.core.api.deferred import raw_bytes
from kimo.core.db.connections import in_thread
from kimo.core.errors import Invalid, KimoError, TooLarge, Unavailable
from kimo.core.scheduling.notifications import notifier

T = TypeVar("T")
Reply = dict[str, Any]
Stream = AsyncGenerator[Reply, None]
Procedure = Callable[["Call"], Awaitable[Reply] | Stream]

STREAM_TYPE = "application/connect+json"
PREFIX = struct.Struct(">BI")
LAST = 2
FIRST_CHECK_S = 0.2  # Most streams end sooner, and so need no second check.
RECHECK_S = 60
MAX_MESSAGE_BYTES = 256 * 2**10
CODES = {
    400: "invalid_argument",
    401: "unauthenticated",
    402: "permission_denied",
    403: "permission_denied",
    404: "not_found",
    409: "failed_precondition",
    413: "out_of_range",
    429: "resource_exhausted",
    501: "unimplemented",
    502: "unavailable",
    503: "unavailable",
    504: "deadline_exceeded",
}


class Message(msgspec.Struct, rename="camel", kw_only=True):
    """As in protobuf, a field that has its default is not sent."""


@dataclass(frozen=True)
class Call:
    session: Session
    actor: str
    headers: Mapping[str, str]
    body: Any
    check_again: Callable[[], None]
    """Raises if the call would be refused now."""

    @property
    def timeout_s(self) -> float | None:
        milliseconds = self.headers.get("Connect-Timeout-Ms", "0").strip()
        if milliseconds.isdecimal() and len(milliseconds) <= 10:
            return int(milliseconds) / 1000 or None
        raise Invalid.field("Connect-Timeout-Ms", "Must be a whole number of up to 10 digits.")

    async def message(self, shape: type[T], most_bytes: int = MAX_MESSAGE_BYTES) -> T:
        """The request's only one."""
        found = None
        async for each in self.messages(shape, most_bytes):
            found = each
        if found is None:
            raise Invalid("The request has no message.")
        return found

    async def messages(self, shape: type[T], most_bytes: int) -> AsyncIterator[T]:
        is_framed, unread = self.headers.get("Content-Type", "").startswith(STREAM_TYPE), bytearray()
        async for chunk in self.body:
            unread += chunk
            while is_framed and len(unread) >= PREFIX.size:
                if len(unread) < (end := PREFIX.size + PREFIX.unpack_from(unread)[1]):
                    break
                yield _decode(unread[PREFIX.size : end], shape, most_bytes)
                del unread[:end]
            _check_size(len(unread) - PREFIX.size, most_bytes)
        if not is_framed:
            yield _decode(unread or bytearray(b"{}"), shape, most_bytes)
        elif unread:
            raise Invalid("The request ends in the middle of a message.")


async def answer(procedure: Procedure, call: Call) -> HttpResponseBase:
    if isinstance(result := procedure(call), AsyncGenerator):
        # The answer begins only with its first frame: once it has, the SDK may stop sending its request.
        frames = _frames(_while_allowed(result, call))
        return raw_bytes(_after(await anext(frames), frames), {"Content-Type": STREAM_TYPE})
    return HttpResponse(msgspec.json.encode(await result), content_type="application/json")


def refusal(error: KimoError) -> JsonResponse:
    return JsonResponse(_describe(error), status=error.status, headers=error.headers)


async def _after(first: bytes, rest: AsyncGenerator[bytes, None]) -> AsyncIterator[bytes]:
    async with aclosing(rest):
        yield first
        async for frame in rest:
            yield frame


async def _frames(replies: Stream) -> AsyncGenerator[bytes, None]:
    try:
        async with aclosing(replies):
            async for reply in replies:
                yield _frame(0, reply)
    except KimoError as error:
        yield _frame(LAST, {"error": _describe(error)})
    else:
        yield _frame(LAST, {})


async def _while_allowed(replies: Stream, call: Call) -> Stream:
    """A pause, an end or a revoked key cuts a stream, however quiet that is."""
    tasks: list[asyncio.Future[Any]] = [
        asyncio.create_task(_keep_checking(call, subject)) for subject in (call.session.pk, call.actor)
    ]
    try:
        while True:
            tasks[2:] = [asyncio.ensure_future(anext(replies, None))]
            await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            if (reply := next(task for task in tasks if task.done()).result()) is None:
                return
            yield reply
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        await replies.aclose()


async def _keep_checking(call: Call, subject: str) -> None:
    """Raise as soon as the call is no longer allowed. It is checked whenever `subject` changes."""
    await asyncio.sleep(FIRST_CHECK_S)
    async for _ in notifier.changes(subject, poll_s=RECHECK_S):
        with suppress(Unavailable):
            await in_thread(connections.threads, call.check_again)


def _frame(flags: int, reply: Reply) -> bytes:
    text = msgspec.json.encode(reply)
    return PREFIX.pack(flags, len(text)) + text


def _describe(error: KimoError) -> Reply:
    code = "already_exists" if isinstance(error, Exists) else CODES.get(error.status, "unknown")
    return {"code": code, "message": error.message}


def _decode(text: bytearray, shape: type[T], most_bytes: int) -> T:
    _check_size(len(text), most_bytes)
    try:
        return msgspec.json.decode(text, type=shape)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise Invalid(f"The message is not valid: {error}.") from None


def _check_size(size: int, most_bytes: int) -> None:
    if size > most_bytes:
        raise TooLarge(f"This message can be {most_bytes // 2**10} KiB at most.")
