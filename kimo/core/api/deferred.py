"""Responses that wait for a pod. A view validates the request, and leaves the rest to the event loop."""

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import suppress
from typing import Any

from django.http import HttpResponse, HttpResponseBase, StreamingHttpResponse
from drf_spectacular.types import OpenApiTypes

from kimo.core.api.body_limits import Application, Receive, Send
from kimo.core.api.errors import error_response
from kimo.core.errors import KimoError

# A workload wrote these bytes, so a browser must never render them as one of Kimo's pages.
RAW_HEADERS = {
    "Content-Type": "application/octet-stream",
    "Content-Security-Policy": "sandbox",
    "Cache-Control": "no-store",
    "X-Accel-Buffering": "no",
}
# These describe a binary request and a binary response to `extend_schema`.
BINARY_REQUEST = {RAW_HEADERS["Content-Type"]: OpenApiTypes.BINARY}
BINARY_RESPONSE = {(200, RAW_HEADERS["Content-Type"]): OpenApiTypes.BINARY}


class DeferredResponse(HttpResponse):
    """A placeholder that the middleware replaces with the result of `work`, holding no thread meanwhile."""

    def __init__(
        self,
        work: Callable[[], Awaitable[HttpResponseBase]],
        render_error: Callable[[KimoError], HttpResponseBase] = error_response,
    ) -> None:
        super().__init__()
        self._work, self._render_error = work, render_error

    async def finish(self) -> HttpResponseBase:
        """Await the work and return its response, or the error response if it raises KimoError."""
        try:
            return await self._work()
        except KimoError as error:
            return self._render_error(error)


def stream_bytes(
    content: AsyncIterator[bytes], headers: dict[str, Any] | None = None
) -> StreamingHttpResponse:
    """Return a streaming response for untrusted bytes, with headers that stop a browser rendering them."""
    return StreamingHttpResponse(content, headers=RAW_HEADERS | (headers or {}))


def abort_failed_streams(application: Application) -> Application:
    """Wrap the application so that a KimoError in mid-stream truncates the response, with no traceback."""

    async def guarded(scope: dict[str, Any], receive: Receive, send: Send) -> None:
        with suppress(KimoError):
            await application(scope, receive, send)

    return guarded
