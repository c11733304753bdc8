"""`?wait=N`. The views are synchronous, so the waiting happens around them, with no connection held."""

import asyncio
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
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
from kimo.core.scheduling import notifications

MAX_WAIT_S = 60
REREAD_S = 2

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


class Doorbells:
    """One subscription for all waiters of this process."""

    def __init__(self) -> None:
        self.by_subject: dict[str, set[asyncio.Event]] = defaultdict(set)
        self.listener: asyncio.Task[None] | None = None
        self.is_closing = False

    def close(self) -> None:
        """The process is about to end. Each held answer goes out as things stand, rather than not at all."""
        self.is_closing = True
        for subject in self.by_subject:
            self.ring(subject)

    def ring(self, subject: str) -> None:
        for bell in self.by_subject.get(subject, ()):
            bell.set()

    @contextmanager
    def bell_for(self, subject: str) -> Iterator[asyncio.Event]:
        bell = asyncio.Event()
        self.by_subject[subject].add(bell)
        try:
            yield bell
        finally:
            self.by_subject[subject].discard(bell)
            if not self.by_subject[subject]:
                del self.by_subject[subject]

    def listen(self) -> None:
        if self.listener is None or self.listener.done():
            self.listener = asyncio.create_task(notifications.listen(self.ring))


doorbells = Doorbells()


@async_only_middleware
def waiting_middleware(
    get_response: Callable[[HttpRequest], Awaitable[HttpResponseBase]],
) -> Callable[[HttpRequest], Awaitable[HttpResponseBase]]:
    async def middleware(request: HttpRequest) -> HttpResponseBase:
        if "wait" in request.META.get("QUERY_STRING", ""):
            doorbells.listen()
        first = await _answer_when_ready(request, get_response)
        if isinstance(first, Deferred):
            _dismiss_thread()
            last = await first.finish()
        elif hold := getattr(first, "hold", None):
            doorbells.listen()
            _dismiss_thread()
            with doorbells.bell_for(hold.subject) as bell:
                last = await _wait(hold, bell) or first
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
    clock = asyncio.get_running_loop().time
    deadline, response = clock() + MAX_WAIT_S, await get_response(request)
    while (subject := getattr(response, "waits_for", "")) and clock() < deadline and not doorbells.is_closing:
        doorbells.listen()
        _dismiss_thread()
        with doorbells.bell_for(subject) as bell:
            await rung(bell, 1)
        response = await get_response(request)
    return response


def _dismiss_thread() -> None:
    """Django keeps a request's thread until it has answered. It starts another if it needs one."""
    context = SyncToAsync.thread_sensitive_context.get(None)
    if context and (thread := SyncToAsync.context_to_thread_executor.pop(context, None)):
        thread.shutdown(wait=False)


async def _wait(hold: Hold, bell: asyncio.Event) -> HttpResponseBase | None:
    clock = asyncio.get_running_loop().time
    deadline, response, passing = clock() + hold.seconds, None, True
    while True:
        bell.clear()
        try:
            response, passing = await in_thread(readers, hold.look_again)
        except KimoError as error:
            # What was asked for has happened: an outage now must not make it look refused.
            if error.status < 500:
                return error_response(error)
        if not passing or clock() >= deadline or doorbells.is_closing:
            return response
        await rung(bell, deadline - clock())


async def rung(bell: asyncio.Event, seconds: float = REREAD_S) -> None:
    """Return when it rings, or when it is time to look anyway."""
    with suppress(TimeoutError):
        async with asyncio.timeout(min(REREAD_S, seconds)):
            await bell.wait()
