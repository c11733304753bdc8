"""Implements `?wait=N`. Views are synchronous, so a middleware waits, with no thread or connection held."""

from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

from django.http import HttpRequest, HttpResponseBase
from django.utils.decorators import async_only_middleware

from kimo.core.api.deferred import DeferredResponse
from kimo.core.api.errors import error_response
from kimo.core.api.fields import DurationField, Filters
from kimo.core.api.request_threads import release_thread
from kimo.core.db.connections import in_thread
from kimo.core.errors import KimoError
from kimo.core.scheduling.notifications import notifier

MAX_WAIT_S = 60

AsyncView = Callable[[HttpRequest], Awaitable[HttpResponseBase]]

# It has few threads, so that many waiting requests cannot take every database connection from the API.
read_executor = ThreadPoolExecutor(2, "wait")


class WaitQuery(Filters):
    wait = DurationField(
        min_value=0, default=0, help_text=f"Hold the answer until the object settles, {MAX_WAIT_S} s at most."
    )

    def to_internal_value(self, data: Any) -> Any:
        return super().to_internal_value(data | {"wait": MAX_WAIT_S} if data.get("wait") == "" else data)


@dataclass(frozen=True)
class LongPoll:
    """A view sets this as its response's `long_poll`, to delay the response until an object settles."""

    subject: str
    """The id of the object whose changes are awaited."""
    timeout_s: float
    poll: Callable[[], tuple[HttpResponseBase, bool]]
    """Returns an up-to-date response, and whether the object is still transitional."""


@async_only_middleware
def waiting_middleware(get_response: AsyncView) -> AsyncView:
    """Return middleware that completes deferred responses and long polls in the event loop.

    The final response inherits the headers that inner middleware put on the first one.
    """

    async def middleware(request: HttpRequest) -> HttpResponseBase:
        if "wait" in request.META.get("QUERY_STRING", ""):
            notifier.subscribe()
        first = await _call_until_ready(request, get_response)
        if isinstance(first, DeferredResponse):
            release_thread()
            last = await first.finish()
        elif long_poll := getattr(first, "long_poll", None):
            release_thread()
            last = await _wait(long_poll) or first
        else:
            return first
        for name, value in first.items():
            if name not in ("Content-Length", "Retry-After"):
                last.setdefault(name, value)
        return last

    return middleware


async def _call_until_ready(request: HttpRequest, get_response: AsyncView) -> HttpResponseBase:
    """Call the view, and call it again for as long as it raises TryAgainSoon, up to MAX_WAIT_S."""
    response = await get_response(request)
    if subject := getattr(response, "retry_subject", ""):
        async for _ in notifier.changes(subject, timeout_s=MAX_WAIT_S, poll_s=1):
            if not hasattr(response := await get_response(request), "retry_subject"):
                break
            release_thread()
    return response


async def _wait(long_poll: LongPoll) -> HttpResponseBase | None:
    """Return the response once the object has settled or time is up, or None if it could not be read."""
    response, is_transitional = None, True
    async for _ in notifier.changes(long_poll.subject, timeout_s=long_poll.timeout_s):
        try:
            response, is_transitional = await in_thread(read_executor, long_poll.poll)
        except KimoError as error:
            # The request has taken effect, so an outage while waiting must not make it look as if it failed.
            if error.status < 500:
                return error_response(error)
        if not is_transitional:
            break
    return response
