"""Limits on how much work of one sort a process does at once."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from kimo.core.db.connections import release_connection

# This many callers wait briefly for a slot, so that a burst of small jobs need not wait for the tick.
MAX_WAITING = 16
SLOT_WAIT_S = 2


class ConcurrencyLimitReached(Exception):
    """No slot is free in this process. The row stays due, so the work is queued again."""


class ConcurrencyLimit:
    """A semaphore with `count` slots, of which one tenant may hold `each`."""

    def __init__(self, count: int, *, each: int) -> None:
        self._count, self._each = count, each
        self._waiting = 0
        self._holders: list[str] = []
        self._changed = threading.Condition()

    @contextmanager
    def acquire(self, tenant: str) -> Iterator[None]:
        """Hold a slot for the block. Raises ConcurrencyLimitReached if none is free after a short wait."""

        def is_free() -> bool:
            return len(self._holders) < self._count and self._holders.count(tenant) < self._each

        release_connection()
        with self._changed:
            if not is_free() and self._waiting < MAX_WAITING:
                self._waiting += 1
                self._changed.wait_for(is_free, SLOT_WAIT_S)
                self._waiting -= 1
            if not is_free():
                raise ConcurrencyLimitReached
            self._holders.append(tenant)
        try:
            yield
        finally:
            with self._changed:
                self._holders.remove(tenant)
                self._changed.notify_all()
