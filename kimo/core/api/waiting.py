"""`?wait=N`. The views are synchronous, so the waiting happens around them, with no connection held."""

from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

from asgiref.sync import SyncToAsync
from django.http import HttpRequest, HttpResponseBase
from django.utils.decorators import async_only_middleware

from kimo.core.api.deferred import Deferred
from kimo.core.api.errors import error_response
from kimo.core.api.fields import DurationField, Filters
from kimo.core.db.connections import in_thread
from kimo.core.errors import KimoError
from kimo.core.scheduling.notifications import notifier

MAX_WAIT_S = 60

# Few threads, so that a crowd of waiters cannot take every connection from the API.
readers = ThreadPoolExecutor(2, "wait")


class WaitQuery(Filters):
    wait = DurationField(
        least=0, default=0, help_text=f"Hold the answer until the object settles, {MAX_WAIT_S} s at most."
    )

    def to_internal_value(self, data: Any) -> Any:
        return super().to_internal_value(data | {"wait": MAX_WAIT_S} if data.get("wait") == "" else data)


@dataclass(frozen=True)
class Hold:
    """A view sets this on its response, as `hold`, to have the answer kept back."""

    subject: str
    seconds: float
    look_again: Callable[[], tuple[HttpResponseBase, bool]]
    """Gives the answer as of now, and whether it is still worth waiting."""


@async_only_middleware
def waiting_middleware(
    get_response: Callable[[HttpRequest], Awaitable[HttpResponseBase]],
) -> Callable[[HttpRequest], Awaitable[HttpResponseBase]]:
    async def middleware(request: HttpRequest) -> HttpResponseBase:
        if "wait" in request.META.get("QUERY_STRING", ""):
            notifier.subscribe()
        first = await _answer_when_ready(request, get_response)
        if isinstance(first, Deferred):
            _dismiss_thread()
            last = await first.finish()
        elif hold := getattr(first, "hold", None):
            _dismiss_thread()
            last = await _wait(hold) or first
        else:
            return first
        for name, value in first.items():
            if name not in ("Content-Length", "Retry-After"):
                last.setdefault(name, value)
        return last

    return middleware


async def _answer_when_ready(
    request: HttpRequest, get_response: Callable[[HttpRequest], Awaitable[HttpResponseBase]]
) -> HttpResponseBase:
    """Call the view, and call it again for as long as it answers with TryAgainSoon, up to MAX_WAIT_S."""
    response = await get_response(request)
    if subject := getattr(response, "waits_for", ""):
        async for _ in notifier.changes(subject, timeout_s=MAX_WAIT_S, poll_s=1):
            if not hasattr(response := await get_response(request), "waits_for"):
                break
            _dismiss_thread()
    return response


def _dismiss_thread() -> None:
    """Django keeps a request's thread until it has answered. It starts another if it needs one."""
    context = SyncToAsync.thread_sensitive_context.get(None)
    if context and (thread := SyncToAsync.context_to_thread_executor.pop(context, None)):
        thread.shutdown(wait=False)


async def _wait(hold: Hold) -> HttpResponseBase | None:
    """Return the answer once the object has settled or the time is up, or None if it could not be read."""
    response, is_transitional = None, True
    async for _ in notifier.changes(hold.subject, timeout_s=hold.seconds):
        try:
            response, is_transitional = await in_thread(readers, hold.look_again)
        except KimoError as error:
            # What was asked for has happened: an outage now must not make it look refused.
            if error.status < 500:
                return error_response(error)
        if not is_transitional:
            break
    return response
