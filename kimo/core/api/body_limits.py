"""ASGI middleware that limits the size of request bodies, which Django would spool whole before any view."""

import asyncio
import json
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from typing import Any

from django.utils.http import parse_header_parameters

from kimo.core.errors import Invalid, KimoError, TooLarge

MAX_BODY_BYTES = 2 * 2**20
FRAMING_HEADERS = (b"content-length", b"transfer-encoding")
TOO_LARGE = TooLarge(f"A request's body can be {MAX_BODY_BYTES // 2**20} MiB at most.")

Message = Mapping[str, Any]
Receive = Callable[[], Awaitable[Message]]
Send = Callable[[Message], Awaitable[None]]
Application = Callable[[dict[str, Any], Receive, Send], Awaitable[None]]


def limit_bodies(
    application: Application, uploads: tuple[str, ...] = (), json_puts: tuple[str, ...] = ()
) -> Application:
    """Wrap the application so that a body over MAX_BODY_BYTES gets 413, and a bad Content-Type gets 400.

    Uploads have no limit here. They are the POSTs to a path that begins with one of `uploads`, and the PUTs
    to a path that begins with none of `json_puts`.
    """

    async def limited(scope: dict[str, Any], receive: Receive, send: Send) -> None:
        content_type = b",".join(value for name, value in scope["headers"] if name == b"content-type")
        try:  # Django parses this header before any error handler is in place.
            parse_header_parameters(content_type.decode("latin-1"))
        except (ValueError, LookupError):
            return await send_error(send, Invalid("The header Content-Type is not valid."))
        method, is_under = scope["method"], scope["path"].startswith
        if (method == "PUT" and not is_under(json_puts)) or (method == "POST" and is_under(uploads)):
            return await _stream_upload(application, scope, receive, send)
        if int(dict(scope["headers"]).get(b"content-length", 0)) > MAX_BODY_BYTES:
            return await send_error(send, TOO_LARGE)
        body, more = bytearray(), True
        while more:
            message = await receive()
            if message["type"] != "http.request":
                return None
            body += message.get("body", b"")
            more = message.get("more_body", False)
            if len(body) > MAX_BODY_BYTES:
                return await send_error(send, TOO_LARGE)
        # DRF treats a body without Content-Length, such as a chunked one, as empty.
        headers = [header for header in scope["headers"] if header[0] not in FRAMING_HEADERS]
        unread = [{"type": "http.request", "body": bytes(body)}]

        async def replay() -> Message:
            return unread.pop() if unread else await receive()

        length = (b"content-length", b"%d" % len(body))
        return await application({**scope, "headers": [*headers, length]}, replay, send)

    return limited


async def _stream_upload(
    application: Application, scope: dict[str, Any], receive: Receive, send: Send
) -> None:
    """Call the application with an empty body, and stream the real one to its view in `scope["body"]`."""
    unread, body_ended = [{"type": "http.request"}], asyncio.Event()

    async def body() -> AsyncIterator[bytes]:
        while not body_ended.is_set():
            if (message := await receive())["type"] != "http.request":
                raise Invalid("The upload was cut off.")
            yield message.get("body", b"")
            if not message.get("more_body"):
                body_ended.set()

    async def receive_without_body() -> Message:
        if unread:
            return unread.pop()
        await body_ended.wait()
        return await receive()

    await application({**scope, "body": body()}, receive_without_body, send)


async def send_error(send: Send, error: KimoError) -> None:
    """Answer with the error, for middleware that runs outside Django."""
    body = json.dumps(error.body).encode()
    headers = [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(body))]
    if retry_after_s := getattr(error, "retry_after_s", None):
        headers.append((b"retry-after", b"%d" % retry_after_s))
    await send({"type": "http.response.start", "status": error.status, "headers": headers})
    await send({"type": "http.response.body", "body": body})
