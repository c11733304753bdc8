"""The base of billed models, which writes billing intervals in the transaction of each transition."""

from datetime import datetime
from typing import Any, ClassVar, NamedTuple, Self

from django.db import transaction
from django.utils import timezone

from billing.models import BillingInterval
from kimo.core.db.state_machine import Condition, StateMachine
from projects.models import InOrganization


class Rate(NamedTuple):
    """What an object is billed for. The fields are those of BillingInterval."""

    meter: str
    size_bytes: int = 0
    generation: int | None = None
    ends_by: datetime | None = None


class Metered(InOrganization, StateMachine):
    """A billed state machine. A subclass has a `project`, and returns its Rate."""

    billed_states: ClassVar[tuple[str, ...]]
    rate_columns: ClassVar[tuple[str, ...]] = ()
    """The columns, besides the state, that can change and that the rate depends on."""

    project_id: Any

    class Meta:
        abstract = True

    def get_rate(self) -> Rate | None:
        """Return what the object is billed for now, or None if it is free. Called only in `billed_states`."""
        raise NotImplementedError

    @property
    def name_on_bill(self) -> str:
        return str(self)

    def save_new(self, *, reason: str, actor: str) -> Self:
        """Insert the object, and open a billing interval in the same transaction if its state is billed."""
        with transaction.atomic(savepoint=False):
            super().save_new(reason=reason, actor=actor)
            if self.state in self.billed_states:
                self.sync_billing_interval(self.changed_at)
        return self

    def update_if_current(self, *where: Condition, **columns: Any) -> bool:
        """Make the conditional update. If it can change the rate, sync the billing interval atomically."""
        is_billed = any(state in self.billed_states for state in (self.state, columns.get("state")))
        if not (is_billed and columns.keys() & {"state", *self.rate_columns}):
            return super().update_if_current(*where, **columns)
        with transaction.atomic(savepoint=False):
            if updated := super().update_if_current(*where, **columns):
                # The precondition does not cover every rate column, so this instance's may be stale.
                unwritten = [name for name in self.rate_columns if name not in columns]
                if unwritten and self.state in self.billed_states:
                    self.refresh_from_db(fields=unwritten)
                self.sync_billing_interval(columns.get("changed_at") or timezone.now())
        return updated

    def sync_billing_interval(self, at: datetime) -> None:
        """End the open billing interval at `at` if the rate has changed, and open one for any new rate.

        If only the expiry has changed, the open interval is updated. The object's row must be locked.
        """
        rate = self.get_rate() if self.state in self.billed_states else None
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

    def restore_billing(self, is_charged: bool) -> None:
        """After a restore, bill the object from now if `is_charged`, and otherwise end its open interval."""
        now, open_intervals = timezone.now(), BillingInterval.objects.filter(subject=self.pk, ended_at=None)
        if not is_charged:
            open_intervals.update(started_at=now, ended_at=now, due_at=None)
        elif not open_intervals.exists():  # An earlier restore found its data missing.
            self.sync_billing_interval(now)


def _move_expiry(interval: BillingInterval, ends_by: datetime | None, now: datetime) -> None:
    """Save a changed expiry on the interval, but never one so early that it would refund time used."""
    if ends_by != interval.ends_by:
        interval.ends_by = max(ends_by, interval.get_billable_end(now)) if ends_by else None
        interval.save(update_fields=["ends_by"])
