"""Slow work is done by one process at a time, for as long as that keeps saying so in the row."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any

from django.db import models
from django.db.models import Q
from django.utils import timezone

from kimo.core.db.connections import release_connection, unit_of_work
from kimo.core.db.state_machine import Columns, StateMachine
from kimo.core.errors import Unavailable

TERM = timedelta(seconds=10)
RENEW_S = 2
# So many wait briefly for a slot, so that a crowd of small jobs need not wait for the tick.
MOST_WAITING = 16
SLOT_WAIT_S = 2


class LeaseLost(Exception):
    """Another process has taken over, or the work has been called off."""


class NoRoom(Exception):
    """This process does as much of that kind of work as it may. The row stays due."""


class Leased(StateMachine):
    due_at = models.DateTimeField(null=True)
    lease = models.PositiveIntegerField(default=0)
    """Raised by each process that takes it on, so that an earlier one can write nothing more."""
    leased_until = models.DateTimeField(null=True)

    is_lost = False

    class Meta:
        abstract = True

    def fence(self) -> Q:
        return super().fence() & Q(lease=self.lease)

    def without_lease(self) -> Columns:
        """For an arrow that calls off whatever is at work on it."""
        return {"lease": self.lease + 1, "leased_until": None}

    def carry_on(self) -> None:
        """Long work calls this often. It also lets go of the connection, of which there are few."""
        release_connection()
        if self.is_lost:
            raise LeaseLost

    def amend_leased(self, **columns: Any) -> None:
        """For work that must end if its write does not count."""
        if not self.amend(**columns):
            raise LeaseLost

    def hold_row(self) -> None:
        """In a transaction whose other writes must count only if the lease still holds."""
        if not self._row().filter(self.fence()).update(leased_until=timezone.now() + TERM):
            raise LeaseLost

    def take_lease(self) -> bool:
        now = timezone.now()
        free = self._row().filter(self.fence(), Q(leased_until=None) | Q(leased_until__lt=now))
        if won := bool(free.update(lease=self.lease + 1, leased_until=now + TERM)):
            self.lease += 1
        return won

    @contextmanager
    def renewing_lease(self) -> Iterator[None]:
        """Until the block ends, which a lost lease makes it do early."""
        done = threading.Event()
        renewer = threading.Thread(target=self._renew, args=[done], daemon=True)
        renewer.start()
        try:
            with suppress(LeaseLost):
                yield
        finally:
            done.set()
            renewer.join()
            self._row().filter(lease=self.lease).update(leased_until=None)

    def _renew(self, done: threading.Event) -> None:
        while not done.wait(RENEW_S):
            with suppress(Unavailable), unit_of_work():
                if not self._row().filter(lease=self.lease).update(leased_until=timezone.now() + TERM):
                    self.is_lost = True

    def _row(self) -> models.QuerySet:
        return type(self)._default_manager.filter(pk=self.pk)


class Slots:
    """Bounds what one process spends on one kind of work, and on `each` tenant's part of it."""

    def __init__(self, count: int, *, each: int) -> None:
        self._count, self._each = count, each
        self._room = MOST_WAITING
        self._holders: list[str] = []
        self._changed = threading.Condition()

    @contextmanager
    def one(self, tenant: str) -> Iterator[None]:
        def is_free() -> bool:
            return len(self._holders) < self._count and self._holders.count(tenant) < self._each

        release_connection()
        with self._changed:
            if not is_free() and self._room:
                self._room -= 1
                self._changed.wait_for(is_free, SLOT_WAIT_S)
                self._room += 1
            if not is_free():
                raise NoRoom
            self._holders.append(tenant)
        try:
            yield
        finally:
            with self._changed:
                self._holders.remove(tenant)
                self._changed.notify_all()
