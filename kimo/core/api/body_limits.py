"""Django spools a whole body before any view sees it, so the limit on size stands in front of Django.

A PUT is an upload, and so is a POST under an `uploads` prefix. Django sees it with no body, and its view
reads that from `scope["body"]`, if at all.
"""

import asyncio
import json
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from typing import Any

from django.utils.http import parse_header_parameters

from kimo.core.errors import Invalid, KimoError, TooLarge

MAX_BODY_BYTES = 2 * 2**20
TOO_LARGE = TooLarge(f"A request's body can be {MAX_BODY_BYTES // 2**20} MiB at most.")

Message = Mapping[str, Any]
Receive = Callable[[], Awaitable[Message]]
Send = Callable[[Message], Awaitable[None]]
Application = Callable[[dict[str, Any], Receive, Send], Awaitable[None]]


def limit_bodies(application: Application, uploads: tuple[str, ...] = ()) -> Application:
    async def limited(scope: dict[str, Any], receive: Receive, send: Send) -> None:
        content_type = b",".join(value for name, value in scope["headers"] if name == b"content-type")
        try:  # Django reads it before any handler of errors is in place.
            parse_header_parameters(content_type.decode("latin-1"))
        except (ValueError, LookupError):
            return await _refuse(send, Invalid("The header Content-Type is not valid."))
        if scope["method"] == "PUT" or (scope["method"] == "POST" and scope["path"].startswith(uploads)):
            return await _stream(application, scope, receive, send)
        if int(dict(scope["headers"]).get(b"content-length", 0)) > MAX_BODY_BYTES:
            return await _refuse(send, TOO_LARGE)
        body, more = bytearray(), True
        while more:
            message = await receive()
            if message["type"] != "http.request":
                return None
            body += message.get("body", b"")
            more = message.get("more_body", False)
            if len(body) > MAX_BODY_BYTES:
                return await _refuse(send, TOO_LARGE)
        # DRF takes a body with no Content-Length, as a chunked one comes, for an empty one.
        headers = [
            pair for pair in scope["headers"] if pair[0] not in (b"content-length", b"transfer-encoding")
        ]
        unread = [{"type": "http.request", "body": bytes(body)}]

        async def replay() -> Message:
            return unread.pop() if unread else await receive()

        length = (b"content-length", b"%d" % len(body))
        return await application({**scope, "headers": [*headers, length]}, replay, send)

    return limited


async def _stream(application: Application, scope: dict[str, Any], receive: Receive, send: Send) -> None:
    unread, body_ended = [{"type": "http.request"}], asyncio.Event()

    async def body() -> AsyncIterator[bytes]:
        while not body_ended.is_set():
            if (message := await receive())["type"] != "http.request":
                raise Invalid("The upload was cut off.")
            yield message.get("body", b"")
            if not message.get("more_body"):
                body_ended.set()

    async def rest() -> Message:
        if unread:
            return unread.pop()
        await body_ended.wait()
        return await receive()

    await application({**scope, "body": body()}, rest, send)


async def _refuse(send: Send, error: KimoError) -> None:
    body = json.dumps(error.body).encode()
    headers = [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(body))]
    await send({"type": "http.response.start", "status": error.status, "headers": headers})
    await send({"type": "http.response.body", "body": body})
