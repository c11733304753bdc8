"""ASGI middleware that gives each request an id and a line in the access log."""

import logging
import time
from typing import Any

from kimo.core.api.body_limits import Application, Message, Receive, Send
from kimo.core.api.client_addresses import get_client_address
from kimo.core.observability import logs

HEADER = b"x-request-id"

log = logging.getLogger("kimo.request")


def log_requests(application: Application) -> Application:
    """Wrap the application so that each request is logged, and its id is returned in X-Request-Id."""

    async def logged(scope: dict[str, Any], receive: Receive, send: Send) -> None:
        started_at, status = time.monotonic(), None
        request_id = logs.choose_request_id(dict(scope["headers"]).get(HEADER, b"").decode("latin-1"))

        async def send_with_id(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                message = {**message, "headers": [*message["headers"], (HEADER, request_id.encode())]}
            await send(message)

        with logs.context(request_id=request_id):
            try:
                await application(scope, receive, send_with_id)
            finally:
                if log.isEnabledFor(logging.INFO):
                    _log_request(scope, status, time.monotonic() - started_at)

    return logged


def _log_request(scope: dict[str, Any], status: int | None, seconds: float) -> None:
    """Write the request's line in the access log. The query string is left out, as it may hold secrets."""
    path = scope["path"].encode("unicode_escape").decode()[:500]
    extra = logs.fields(
        method=scope["method"],
        path=path,
        status=status,
        duration_ms=round(seconds * 1000, 1),
        client=get_client_address(scope),
    )
    log.info("%s %s", scope["method"], path, extra=extra)
