"""An organization's periods follow each other with no gap, and the last is always open."""

from datetime import datetime, timedelta

from django.conf import settings

from billing import months
from billing.models import Invoice
from projects.models import Organization

ACTOR = "billing"


class Drafts:
    """Use it with the organization held."""

    def __init__(self, organization: Organization) -> None:
        self.organization = organization
        self._open = list(organization.invoices.filter(state=Invoice.State.DRAFT).order_by("period_start"))

    def __contains__(self, invoice_id: str) -> bool:
        return any(draft.pk == invoice_id for draft in self._open)

    @property
    def start(self) -> datetime | None:
        """Usage from before this is late."""
        return self._open[0].period_start if self._open else None

    def taking(self, moment: datetime) -> Invoice:
        """That of the moment's own period, or the next if that has been closed."""
        while not self._open or self._open[-1].period_end <= moment:
            self._open.append(self._begin_next(moment))
        return next(draft for draft in self._open if draft.period_end > moment)

    def _begin_next(self, moment: datetime) -> Invoice:
        last = self.organization.invoices.order_by("period_start").last()
        start = last.period_end if last else months.start_of(moment)
        end = months.end_of(start)
        # Meters get as long to report the period's last seconds as they may be silent for.
        due_at = end + timedelta(seconds=settings.METER_SILENCE_S)
        draft = Invoice(organization=self.organization, period_start=start, period_end=end, due_at=due_at)
        return draft.save_new(reason="Its period has begun", actor=ACTOR)
