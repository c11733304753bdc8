"""Answers that wait for a pod. A view checks the request, and leaves the rest to the event loop."""

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import suppress
from typing import Any

from django.http import HttpResponse, HttpResponseBase, StreamingHttpResponse
from drf_spectacular.types import OpenApiTypes

from kimo.core.api.body_limits import Application, Receive, Send
from kimo.core.api.errors import error_response
from kimo.core.errors import KimoError

# A workload wrote these bytes, so a browser must never take them for a page of Kimo's.
RAW = {
    "Content-Type": "application/octet-stream",
    "Content-Security-Policy": "sandbox",
    "Cache-Control": "no-store",
    "X-Accel-Buffering": "no",
}
# For the schema.
BYTES = {RAW["Content-Type"]: OpenApiTypes.BINARY}
BYTES_ANSWER = {(200, RAW["Content-Type"]): OpenApiTypes.BINARY}


class Deferred(HttpResponse):
    """The middleware puts what `work` returns in its place, with no turn and no connection held."""

    def __init__(
        self,
        work: Callable[[], Awaitable[HttpResponseBase]],
        refuse: Callable[[KimoError], HttpResponseBase] = error_response,
    ) -> None:
        super().__init__()
        self._work, self._refuse = work, refuse

    async def finish(self) -> HttpResponseBase:
        try:
            return await self._work()
        except KimoError as error:
            return self._refuse(error)


def raw_bytes(content: AsyncIterator[bytes], headers: dict[str, Any] | None = None) -> StreamingHttpResponse:
    return StreamingHttpResponse(content, headers=RAW | (headers or {}))


def cut_failed_streams(application: Application) -> Application:
    """A refusal that comes too late for a status leaves the answer unfinished, which its client can tell."""

    async def guarded(scope: dict[str, Any], receive: Receive, send: Send) -> None:
        with suppress(KimoError):
            await application(scope, receive, send)

    return guarded
