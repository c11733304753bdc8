"""Implements `?wait=N`. Views are synchronous, so a middleware waits, with no thread or connection held."""

from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from django.apps import apps
from django.http import HttpRequest, HttpResponseBase, StreamingHttpResponse
from django.utils.decorators import async_only_middleware

from kimo.core.api import admission
from kimo.core.api.batched_checks import BatchedCheck
from kimo.core.api.deferred import DeferredResponse
from kimo.core.api.errors import error_response
from kimo.core.api.fields import DurationField, Filters
from kimo.core.api.permits import stream_while_permitted, while_permitted
from kimo.core.api.request_threads import release_thread
from kimo.core.db.connections import in_thread
from kimo.core.db.state_machine import StateMachine
from kimo.core.errors import KimoError, Unavailable
from kimo.core.scheduling.fairness import FairExecutor
from kimo.core.scheduling.notifications import POLL_S, notifier

MAX_WAIT_S = 60

AsyncView = Callable[[HttpRequest], Awaitable[HttpResponseBase]]

# It has few threads, so that many waiting requests cannot take every database connection from the API.
read_executor = FairExecutor(2, "wait")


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
        last = await _complete(first)
        if (
            (permit := getattr(first, "permit", None))
            and isinstance(last, StreamingHttpResponse)
            and last.is_async
        ):
            last.streaming_content = stream_while_permitted(permit, aiter(last.streaming_content))  # type: ignore[arg-type]
        if last is first:
            return first
        for name, value in first.items():
            if name not in ("Content-Length", "Retry-After"):
                last.setdefault(name, value)
        return last

    return middleware


async def _call_until_ready(request: HttpRequest, get_response: AsyncView) -> HttpResponseBase:
    """Call the view, and call it again for as long as it raises TryAgainSoon, up to MAX_WAIT_S."""
    response = await get_response(request)
    admission.release_slot()
    if subject := getattr(response, "retry_subject", ""):
        async for _ in notifier.changes(subject, timeout_s=MAX_WAIT_S, poll_s=1):
            with suppress(Unavailable):
                async with admission.another_turn():
                    response = await get_response(request)
            if not hasattr(response, "retry_subject"):
                break
            release_thread()
    return response


async def _complete(response: HttpResponseBase) -> HttpResponseBase:
    """Return the outcome of a deferred response or a long poll, or else the response itself."""
    long_poll = getattr(response, "long_poll", None)
    if not (long_poll or isinstance(response, DeferredResponse)):
        return response
    release_thread()
    try:
        async with while_permitted(getattr(response, "permit", None)):
            if isinstance(response, DeferredResponse):
                return await response.finish()
            assert long_poll
            return await _wait(long_poll) or response
    except KimoError as error:
        return error_response(error)


async def _wait(long_poll: LongPoll) -> HttpResponseBase | None:
    """Return the response once the object has settled or time is up, or None if it could not be read."""
    subject, timeout_s = long_poll.subject, long_poll.timeout_s
    with _settled.watch(subject):
        async for _ in notifier.changes(subject, timeout_s=timeout_s, poll_s=timeout_s):
            if await _settled.check(subject):
                response, is_transitional = await _read(long_poll)
                if not is_transitional:
                    return response
    return (await _read(long_poll))[0]


async def _read(long_poll: LongPoll) -> tuple[HttpResponseBase | None, bool]:
    """Return what the long poll's `poll` returns, or (None, True) in an outage."""
    try:
        async with admission.another_turn():
            return await in_thread(read_executor, long_poll.poll)
    except KimoError as error:
        if error.status < 500:
            raise
        return None, True  # The request has taken effect, so it must not look as if it had failed.


def _find_settled(subjects: set[str]) -> set[str]:
    """Return those of the ids that do not belong to an object in transition."""
    transitional: set[str] = set()
    for model in apps.get_models():
        if issubclass(model, StateMachine) and (
            ids := [each for each in subjects if each.startswith(f"{model.id_prefix}-")]
        ):
            rows: Any = model._default_manager.filter(pk__in=ids)
            transitional.update(rows.filter(state__in=model.transitional_states).values_list("pk", flat=True))
            if others := set(ids) - transitional:
                transitional.update(row.pk for row in rows.filter(pk__in=others) if row.is_transitional)
    return subjects - transitional


# A notification may be lost, so all awaited objects are also looked at every few seconds.
_settled = BatchedCheck(_find_settled, notifier.notify, every_s=POLL_S)
