"""What can be done to an invoice. Each function holds the organization, and so sees all of its usage."""

from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from itertools import islice

from django.conf import settings
from django.db import transaction
from django.db.models import F, Sum
from django.db.models.functions import TruncMonth
from django.template.loader import render_to_string
from django.utils import timezone

from billing import caps, rating
from billing.drafts import ACTOR, Drafts
from billing.models import BillingInterval, Invoice, Line
from billing.statements import COPIED, statement_of
from kimo.core import mail, money
from kimo.core.db import counters
from kimo.core.errors import Invalid, InvalidTransition
from kimo.core.models import Counter
from kimo.core.scheduling import deadlines
from projects.models import Organization, hold_organization

SETTLED_AT_ONCE = 500


@transaction.atomic
def open_books(organization_id: str) -> None:
    """Its first draft. Each closing opens the next."""
    if not (organization := hold_organization(organization_id)).invoices.exists():
        Drafts(organization).taking(timezone.now())


def finalize(invoice: Invoice, *, actor: str, reason: str = "") -> None:
    """Close its period, now if that has not ended. Whatever is reported later goes on the next."""
    with holding(invoice) as organization:
        if not invoice.is_draft:
            raise InvalidTransition(f"Cannot finalize this invoice: it is {invoice.state}.")
        _settle_all(organization)
        statement = statement_of(invoice)
        Line.objects.bulk_create(statement.lines)
        # Last, since every organization's closing waits here for the one before.
        number, now = counters.next_number("invoices"), timezone.now()
        invoice.transition_to(
            Invoice.finalize,
            reason=reason or "Closed on request",
            actor=actor,
            number=number,
            finalized_at=now,
            period_end=min(invoice.period_end, max(now, invoice.period_start + timedelta(microseconds=1))),
            project_names=dict(organization.projects.values_list("pk", "name")),
            **{name: getattr(statement, name) for name in (*COPIED, "total")},
        )
        Drafts(organization).taking(max(now, invoice.period_end))
        if invoice.credits:
            used = {"amount": -invoice.credits, "reason": f"Used for {invoice}"}
            organization.credits.create(**used, invoice=invoice, actor=actor)
        if invoice.total:
            _tell_owners(invoice, f"{invoice} from Kimo")
        elif invoice.credits:
            invoice.transition_to(Invoice.pay, reason="Settled by credit", actor=actor)


def skip_invoice_numbers(last_issued: int) -> None:
    """Make sure that the next invoice gets a higher number than this one."""
    Counter.objects.get_or_create(name="invoices", defaults={"used": 0})
    Counter.objects.filter(name="invoices", used__lt=last_issued).update(used=last_issued)


def pay(invoice: Invoice, *, actor: str, reason: str = "") -> None:
    with holding(invoice):
        invoice.transition_to(Invoice.pay, reason=reason or "Staff recorded its payment", actor=actor)


def void(invoice: Invoice, *, actor: str, reason: str) -> None:
    """Its number and its usage stay with it. Its credit goes back, and it counts against no cap."""
    if not reason.strip():
        raise Invalid.field("reason", "Say why it is void.")
    with holding(invoice) as organization:
        invoice.transition_to(Invoice.void, reason=reason, actor=actor)
        by_month = invoice.usage.annotate(month=TruncMonth("started_at")).values_list("project", "month")
        sums = by_month.annotate(less=-Sum(F("quantity") * F("unit_price")))
        caps.add(organization, {(project_id, month): less for project_id, month, less in sums})
        caps.review(organization, actor=actor)
        if invoice.credits:
            back = {"amount": invoice.credits, "reason": f"{invoice} is void"}
            organization.credits.create(**back, invoice=invoice, actor=actor)


def lapse(invoice: Invoice, *, actor: str, reason: str) -> None:
    with holding(invoice):
        if invoice.state == Invoice.State.FINALIZED:
            invoice.transition_to(Invoice.lapse, reason=reason, actor=actor)
            _tell_owners(invoice, f"{invoice} from Kimo is past due")


def apply_deadlines(organization_id: str, actor: str) -> None:
    """Apply the deadline of each of the organization's invoices that is due, the earliest first."""
    for invoice in deadlines.due(Invoice.objects.filter(organization=organization_id)):
        apply_deadline(invoice)


def apply_deadline(invoice: Invoice) -> None:
    """Finalize a draft whose period has ended, or settle or mark past due an invoice whose term has."""
    with holding(invoice):
        if not invoice.due_at or invoice.due_at > timezone.now():
            return
        if invoice.is_draft:
            finalize(invoice, actor=ACTOR, reason="Its period has ended")
        elif invoice.total:
            lapse(invoice, actor=ACTOR, reason=f"It was not paid by {invoice.pay_by:%Y-%m-%d}")
        else:
            pay(invoice, actor=ACTOR, reason="Nothing was owed")


@contextmanager
def holding(invoice: Invoice) -> Iterator[Organization]:
    with transaction.atomic():
        organization = hold_organization(invoice.organization_id)
        invoice.refresh_from_db()
        invoice.organization = organization
        yield organization


def _settle_all(organization: Organization) -> None:
    unsettled = BillingInterval.objects.filter(organization=organization, due_at__isnull=False).iterator()
    while intervals := list(islice(unsettled, SETTLED_AT_ONCE)):
        rating.settle(organization, intervals)


def _tell_owners(invoice: Invoice, subject: str) -> None:
    context = {
        "invoice": invoice,
        "total": f"{money.written(invoice.total)} {invoice.currency}",
        "address": f"{settings.PUBLIC_URL.geturl()}/api/v1/invoices/{invoice.pk}",
    }
    mail.queue_mail(
        invoice.organization.owners_emails(), subject, render_to_string("email/invoice.txt", context)
    )
