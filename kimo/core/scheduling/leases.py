"""Leases, for work that only one process may do at a time. The holder renews its lease in the row."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime, timedelta
from typing import Any, ClassVar

from django.db import models
from django.db.models import Q
from django.utils import timezone

from kimo.core.db.connections import connection_scope, release_connection
from kimo.core.db.state_machine import Columns, StateMachine
from kimo.core.errors import Unavailable

RENEWALS_PER_LEASE = 5
# It is in the past by every machine's clock.
RELEASED = datetime.fromtimestamp(0, UTC)


class LeaseLost(Exception):
    """Another process has taken the lease, or it has been revoked."""


class Leased(StateMachine):
    lease_duration: ClassVar[timedelta] = timedelta(seconds=10)

    lease = models.PositiveIntegerField(default=0)
    """A fencing token. Each new holder increments it, so that the writes of an earlier one fail."""
    leased_until = models.DateTimeField(null=True)

    is_lease_lost = False

    class Meta:
        abstract = True

    def precondition(self) -> Q:
        return super().precondition() & Q(lease=self.lease)

    def take_lease(self) -> bool:
        """Take the lease if nobody holds it and the row is as it was read. Returns whether it was taken."""
        now = timezone.now()
        free = self._leased_row().filter(self.precondition()).exclude(leased_until__gt=now)
        if won := bool(free.update(lease=self.lease + 1, leased_until=now + self.lease_duration)):
            self.lease += 1
        return won

    @contextmanager
    def renewing_lease(self) -> Iterator[None]:
        """Renew the lease on a thread during the block, then release it. LeaseLost only ends the block."""
        done = threading.Event()
        renewer = threading.Thread(target=self._renew_until, args=[done], daemon=True)
        renewer.start()
        try:
            with suppress(LeaseLost):
                yield
        finally:
            done.set()
            renewer.join()
            self._leased_row().update(leased_until=RELEASED)

    def check_lease(self) -> None:
        """Free the connection, and raise LeaseLost if a renewal has failed. Long work calls this often."""
        release_connection()
        if self.is_lease_lost:
            raise LeaseLost

    def update_or_raise(self, **columns: Any) -> None:
        """Write the columns, or raise LeaseLost if the lease or the state has changed."""
        if not self.update_if_current(**columns):
            raise LeaseLost

    def lock_or_raise(self) -> None:
        """Lock the row until the transaction ends, or raise LeaseLost if the lease or state has changed."""
        if not self._extend_lease(self.precondition()):
            raise LeaseLost

    def revoked_lease(self) -> Columns:
        """Return the columns with which a transition takes the lease away from its holder."""
        return {"lease": self.lease + 1, "leased_until": None}

    def _renew_until(self, done: threading.Event) -> None:
        """Renew the lease regularly until `done` is set, and set `is_lease_lost` if it has been taken."""
        while not done.wait(self.lease_duration.total_seconds() / RENEWALS_PER_LEASE):
            with suppress(Unavailable), connection_scope():
                if not self._extend_lease():
                    self.is_lease_lost = True

    def _extend_lease(self, *where: Q) -> bool:
        """Move the lease's end forward if it is still held and `where` holds. Returns whether it was."""
        leased_until = timezone.now() + self.lease_duration
        return bool(self._leased_row().filter(*where).update(leased_until=leased_until))

    def _leased_row(self) -> models.QuerySet:
        return type(self)._default_manager.filter(pk=self.pk, lease=self.lease)
