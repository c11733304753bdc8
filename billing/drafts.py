"""Draft invoices. An organization's periods follow each other with no gap, and the last is a draft."""

from datetime import datetime, timedelta

from django.conf import settings

from billing import months
from billing.models import Invoice
from projects.models import Organization

ACTOR = "billing"


class DraftInvoices:
    """An organization's draft invoices, oldest first. The organization must be locked while this is used."""

    def __init__(self, organization: Organization) -> None:
        self.organization = organization
        self._drafts = list(organization.invoices.filter(state=Invoice.State.DRAFT).order_by("period_start"))

    def __contains__(self, invoice_id: str) -> bool:
        return any(draft.pk == invoice_id for draft in self._drafts)

    @property
    def start(self) -> datetime | None:
        """Return the start of the oldest draft's period, if there is a draft. Earlier usage is late."""
        return self._drafts[0].period_start if self._drafts else None

    def get_or_create(self, moment: datetime) -> Invoice:
        """Return the oldest draft whose period ends after `moment`, creating drafts up to it as needed."""
        while not self._drafts or self._drafts[-1].period_end <= moment:
            self._drafts.append(self._create_next(moment))
        return next(draft for draft in self._drafts if draft.period_end > moment)

    def _create_next(self, moment: datetime) -> Invoice:
        """Create the draft that follows the last invoice or, if there is none, that of the moment's month."""
        last = self.organization.invoices.order_by("period_start").last()
        start = last.period_end if last else months.start_of(moment)
        end = months.end_of(start)
        # Finalizing waits for the nodes' meters to report the period's last seconds.
        due_at = end + timedelta(seconds=settings.METER_SILENCE_S)
        draft = Invoice(organization=self.organization, period_start=start, period_end=end, due_at=due_at)
        return draft.save_new(reason="Its period has begun", actor=ACTOR)
