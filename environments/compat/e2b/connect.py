"""The Connect protocol, with JSON as its codec: https://connectrpc.com/docs/protocol.

A procedure is an async function of an `EnvdCall`. If it is a generator, its response is a stream.
"""

import asyncio
import re
import struct
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable
from contextlib import aclosing, suppress
from dataclasses import dataclass
from typing import Any, TypeVar

import msgspec
from django.http import HttpResponse, HttpResponseBase, JsonResponse
from django.http.request import HttpHeaders

from environments.compat.e2b.errors import NotRunning
from environments.guest.channel import FolderExists
from environments.kinds.sandboxes.models import Session
from environments.runs import connections
from kimo.core.api.deferred import stream_bytes
from kimo.core.db.connections import in_thread
from kimo.core.errors import Invalid, KimoError, TooLarge, Unavailable
from kimo.core.scheduling.notifications import notifier

T = TypeVar("T")
Reply = dict[str, Any]
Stream = AsyncGenerator[Reply, None]
Procedure = Callable[["EnvdCall"], Awaitable[Reply] | Stream]

STREAM_TYPE = "application/connect+json"
ENVELOPE = struct.Struct(">BI")
END_STREAM_FLAG = 2
RECHECK_S = 60
# The protocol has whole numbers, but the first 2.x SDKs send a float as Python prints it.
MILLISECONDS = re.compile(r"[0-9]{1,10}(\.[0-9]{1,20})?")
MAX_MESSAGE_BYTES = 256 * 2**10
CODES_BY_STATUS = {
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


class StreamCutOff(KimoError):
    """The sandbox has stopped during a call. The SDK then checks its health, and says so in its own words."""

    status = 502


class Message(msgspec.Struct, rename="camel", kw_only=True):
    """The base of request messages. As in protobuf, a client omits a field that has its default."""


@dataclass(frozen=True)
class EnvdCall:
    """An authenticated request to one sandbox. `body` is an async iterable of the bytes as they arrive."""

    session: Session
    actor: str
    headers: HttpHeaders
    body: Any
    check_access: Callable[[], None]
    """Raises a KimoError if the key has been revoked, or the session is paused or has ended."""
    user: str = ""
    """The account for commands and file calls. Empty means the session's default user."""

    @property
    def timeout_s(self) -> float | None:
        """The call's Connect-Timeout-Ms in seconds, or None for no limit. Raises Invalid if malformed."""
        milliseconds = self.headers.get("Connect-Timeout-Ms", "0").strip()
        if MILLISECONDS.fullmatch(milliseconds):
            return float(milliseconds) / 1000 or None
        raise Invalid.field("Connect-Timeout-Ms", "Must be a number of up to 10 digits.")

    async def read_message(self, message_type: type[T], max_bytes: int = MAX_MESSAGE_BYTES) -> T:
        """Read the whole request and return its last, normally only, message. Raises Invalid if none."""
        last = None
        async for message in self.read_messages(message_type, max_bytes):
            last = message
        if last is None:
            raise Invalid("The request has no message.")
        return last

    async def read_messages(self, message_type: type[T], max_bytes: int) -> AsyncIterator[T]:
        """Yield each message of a streamed request, or a unary one's body. Raises Invalid or TooLarge."""
        is_framed, buffer = self.headers.get("Content-Type", "").startswith(STREAM_TYPE), bytearray()
        async for chunk in self.body:
            buffer += chunk
            while is_framed and len(buffer) >= ENVELOPE.size:
                if len(buffer) < (end := ENVELOPE.size + ENVELOPE.unpack_from(buffer)[1]):
                    break
                yield _decode(buffer[ENVELOPE.size : end], message_type, max_bytes)
                del buffer[:end]
            _check_size(len(buffer) - ENVELOPE.size, max_bytes)
        if not is_framed:
            yield _decode(buffer or bytearray(b"{}"), message_type, max_bytes)
        elif buffer:
            raise Invalid("The request ends in the middle of a message.")


async def run_procedure(call: EnvdCall, procedure: Procedure) -> HttpResponseBase:
    """Call the procedure, and return its reply as JSON, or its replies as a Connect stream."""
    if isinstance(result := procedure(call), AsyncGenerator):
        # The headers wait for the first frame, because the SDK may stop sending its request once it has them.
        frames = _encode_stream(relay_while_allowed(result, call))
        return stream_bytes(_prepend(await anext(frames), frames), {"Content-Type": STREAM_TYPE})
    return HttpResponse(msgspec.json.encode(await result), content_type="application/json")


def render_error(error: KimoError) -> JsonResponse:
    return JsonResponse(_dump_error(error), status=error.status, headers=error.headers)


async def _prepend(first: bytes, rest: AsyncGenerator[bytes, None]) -> AsyncIterator[bytes]:
    async with aclosing(rest):
        yield first
        async for frame in rest:
            yield frame


async def _encode_stream(replies: Stream) -> AsyncGenerator[bytes, None]:
    """Yield a frame for each reply, and then the final frame, which has any KimoError that was raised."""
    try:
        async with aclosing(replies):
            async for reply in replies:
                yield _encode_frame(0, reply)
    except KimoError as error:
        yield _encode_frame(END_STREAM_FLAG, {"error": _dump_error(error)})
    else:
        yield _encode_frame(END_STREAM_FLAG, {})


async def relay_while_allowed(replies: Stream, call: EnvdCall) -> Stream:
    """Yield the replies, but raise as soon as the call loses access, even while no reply is coming."""
    checks = [asyncio.create_task(_watch_access(call, subject)) for subject in (call.session.pk, call.actor)]
    tasks: list[asyncio.Future[Any]] = []
    try:
        while True:
            tasks = [*checks, asyncio.ensure_future(anext(replies, None))]
            await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            if (reply := next(task for task in tasks if task.done()).result()) is None:
                return
            yield reply
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        await replies.aclose()


async def _watch_access(call: EnvdCall, subject: str) -> None:
    """Check access whenever the object with the id `subject` changes, and raise once it has lapsed."""
    async for _ in notifier.changes(subject, poll_s=RECHECK_S, at_once=False):
        try:
            with suppress(Unavailable):
                await in_thread(connections.threads, call.check_access)
        except NotRunning as error:
            reason = error.message.partition(". ")[2]
            raise StreamCutOff(f"The sandbox has stopped running. {reason}") from None


def _encode_frame(flags: int, reply: Reply) -> bytes:
    text = msgspec.json.encode(reply)
    return ENVELOPE.pack(flags, len(text)) + text


def _dump_error(error: KimoError) -> Reply:
    code = (
        "already_exists" if isinstance(error, FolderExists) else CODES_BY_STATUS.get(error.status, "unknown")
    )
    return {"code": code, "message": error.message}


def _decode(text: bytearray, message_type: type[T], max_bytes: int) -> T:
    _check_size(len(text), max_bytes)
    try:
        return msgspec.json.decode(text, type=message_type)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise Invalid(f"The message is not valid: {error}.") from None


def _check_size(size: int, max_bytes: int) -> None:
    if size > max_bytes:
        raise TooLarge(f"This message can be {max_bytes // 2**10} KiB at most.")
