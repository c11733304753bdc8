"""Queues in which tenants take turns, so that one tenant's backlog does not delay another's work."""

import threading
from collections import Counter, deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any, Generic, TypeVar

T = TypeVar("T")

current_tenant: ContextVar[str] = ContextVar("tenant", default="")
"""Whom the current code works for: usually an organization's id, and "" for Kimo's own work."""


@contextmanager
def working_for(tenant: str) -> Iterator[None]:
    """Count the work that is queued in the block as that tenant's."""
    token = current_tenant.set(tenant)
    try:
        yield
    finally:
        current_tenant.reset(token)


class FairQueue(Generic[T]):
    """One first-in, first-out queue for each tenant, and a count of each tenant's running items."""

    def __init__(self) -> None:
        self.waiting: dict[str, deque[T]] = {}
        """The tenant that was served longest ago comes first."""
        self.running: Counter[str] = Counter()

    def add(self, tenant: str, item: T) -> None:
        self.waiting.setdefault(tenant, deque()).append(item)

    def choose_tenant(self, may_start: Callable[[str], bool] | None = None) -> str | None:
        """Return the waiting tenant with the fewest running items, of those that may start one, or None."""
        return min(
            filter(may_start or (lambda _: True), self.waiting), key=self.running.__getitem__, default=None
        )

    def start(self, tenant: str) -> T:
        """Remove and return the tenant's oldest item. It counts as running until `finish` is called."""
        items = self.waiting.pop(tenant)
        item = items.popleft()
        if items:
            self.waiting[tenant] = items
        self.running[tenant] += 1
        return item

    def finish(self, tenant: str) -> None:
        self.running[tenant] -= 1
        if not self.running[tenant]:
            del self.running[tenant]


class FairExecutor(ThreadPoolExecutor):
    """A thread pool that gives each free thread to the tenant that has the fewest."""

    def __init__(self, threads: int, name: str = "") -> None:
        super().__init__(threads, name)
        self._calls: FairQueue[tuple[Future[Any], Callable[[], Any]]] = FairQueue()
        self._calls_lock = threading.Lock()

    def submit(self, function: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
        """Queue the call for the current tenant, and return its future."""
        future: Future[T] = Future()
        with self._calls_lock:
            super().submit(self._run_next)
            self._calls.add(current_tenant.get(), (future, partial(function, *args, **kwargs)))
        return future

    def _run_next(self) -> None:
        """Run the call whose turn it is, which need not be the one that this was submitted for."""
        with self._calls_lock:
            tenant = self._calls.choose_tenant()
            assert tenant is not None
            future, call = self._calls.start(tenant)
        try:
            if future.set_running_or_notify_cancel():
                with working_for(tenant):
                    future.set_result(call())
        except BaseException as error:
            future.set_exception(error)
        finally:
            with self._calls_lock:
                self._calls.finish(tenant)
