"""The state machine's half of a charge: which times are billed. It is written with the arrow itself."""

from collections.abc import Collection
from datetime import datetime
from typing import Any, ClassVar, NamedTuple, Self

from django.db import transaction
from django.utils import timezone

from billing.models import BillingInterval
from kimo.core.db.state_machine import Condition, StateMachine


class Rate(NamedTuple):
    meter: str
    size_bytes: int = 0
    generation: int | None = None
    """Of the pod that a node's meter must confirm, if there is one."""
    ends_by: datetime | None = None


class Metered(StateMachine):
    """A subclass has an `organization` and a `project`, and says what it is charged for."""

    billed_states: ClassVar[tuple[str, ...]]
    rate_columns: ClassVar[tuple[str, ...]] = ()
    """Those that `rate` rests on and that can change, besides the state."""

    organization_id: str
    project_id: Any

    class Meta:
        abstract = True

    def rate(self) -> Rate | None:
        """Asked only in a billed state."""
        raise NotImplementedError

    @property
    def name_on_bill(self) -> str:
        return str(self)

    def save_new(self, *, reason: str, actor: str) -> Self:
        with transaction.atomic(savepoint=False):
            super().save_new(reason=reason, actor=actor)
            if self.state in self.billed_states:
                self.follow_rate(self.changed_at)
        return self

    def update_if_current(self, *where: Condition, **columns: Any) -> bool:
        is_billed = any(state in self.billed_states for state in (self.state, columns.get("state")))
        if not (is_billed and columns.keys() & {"state", *self.rate_columns}):
            return super().update_if_current(*where, **columns)
        with transaction.atomic(savepoint=False):
            if won := super().update_if_current(*where, **columns):
                self._read_rate_columns(but=columns)
                self.follow_rate(columns.get("changed_at") or timezone.now())
        return won

    def follow_rate(self, at: datetime) -> None:
        """With its row held. If the rate has changed, one stretch ends and the next starts."""
        rate = self.rate() if self.state in self.billed_states else None
        if interval := BillingInterval.objects.filter(subject=self.pk, ended_at=None).first():
            at = max(at, interval.started_at)
            if rate and rate[:3] == (interval.meter, interval.size_bytes, interval.generation):
                _move_expiry(interval, rate.ends_by, at)
                return
            interval.ended_at = interval.due_at = at
            interval.save(update_fields=["ended_at", "due_at"])
        if rate:
            BillingInterval.objects.create(
                organization_id=self.organization_id,
                project_id=self.project_id,
                subject=self.pk,
                name=self.name_on_bill,
                started_at=at,
                due_at=at if rate.generation is None else None,
                **rate._asdict(),
            )

    def set_charged(self, is_charged: bool) -> None:
        """After a restore, charge for it from now if its data was found, and otherwise stop charging."""
        now, open_intervals = timezone.now(), BillingInterval.objects.filter(subject=self.pk, ended_at=None)
        if not is_charged:
            open_intervals.update(started_at=now, ended_at=now, due_at=None)
        elif not open_intervals.exists():  # An earlier call found it missing.
            self.follow_rate(now)

    def _read_rate_columns(self, but: Collection[str]) -> None:
        """The fence does not cover them all, so this copy's may be old."""
        unwritten = [name for name in self.rate_columns if name not in but]
        if unwritten and self.state in self.billed_states:
            self.refresh_from_db(fields=unwritten)


def _move_expiry(interval: BillingInterval, ends_by: datetime | None, now: datetime) -> None:
    if ends_by != interval.ends_by:
        # One that is moved into the past does not give back the time that has been used.
        interval.ends_by = ends_by and max(ends_by, interval.end_as_of(now))
        interval.save(update_fields=["ends_by"])
