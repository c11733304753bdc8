"""The operations on invoices, credits and prices.

Those on an invoice or on credit lock the organization's row, so its usage cannot change meanwhile.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime, timedelta
from decimal import Decimal
from itertools import islice

from django.db import transaction
from django.db.models import F, Sum
from django.db.models.functions import TruncMonth
from django.template.loader import render_to_string
from django.utils import timezone

from billing import caps, rating, reports, signals
from billing.drafts import ACTOR, DraftInvoices
from billing.models import BillingInterval, Credit, CreditNote, Invoice, Line, Price
from billing.statements import STORED_FIELDS, get_statement
from kimo.core import console_urls, mail, money
from kimo.core.db import counters
from kimo.core.db.connections import log_errors
from kimo.core.errors import Invalid, InvalidTransition
from kimo.core.models import Counter
from kimo.core.scheduling import deadlines
from projects.models import Organization, lock_organization

SETTLE_BATCH_SIZE = 500
# A price's start may lie this far in the past, and then means now: it takes time to fill in a form.
PRICE_START_GRACE = timedelta(minutes=5)


@transaction.atomic
def create_first_draft(organization_id: str) -> None:
    """Create a draft for this month if the organization has no invoice yet. Finalizing creates the next."""
    organization = lock_organization(organization_id)
    if not organization.invoices.exists():
        DraftInvoices(organization).get_or_create(timezone.now())


def finalize_invoice(invoice: Invoice, *, actor: str, reason: str = "") -> None:
    """Number a draft, store its figures, apply credit, and email the owners if anything is left to pay.

    A period that is not over ends now, and later usage goes on the next draft.
    Raises InvalidTransition if the invoice is not a draft.
    """
    with lock_invoice(invoice) as organization:
        if not invoice.is_draft:
            raise InvalidTransition(f"Cannot finalize this invoice: it is {invoice.state}.")
        unsettled = BillingInterval.objects.filter(organization=organization, due_at__isnull=False).iterator()
        while intervals := list(islice(unsettled, SETTLE_BATCH_SIZE)):
            rating.settle_intervals(organization, intervals)
        statement = get_statement(invoice)
        Line.objects.bulk_create(statement.lines)
        # The number is taken late, because its counter stays locked for all organizations until the commit.
        number, now = counters.next_number("invoices"), timezone.now()
        invoice.transition_to(
            Invoice.finalize,
            reason=reason or "Closed on request",
            actor=actor,
            number=number,
            finalized_at=now,
            period_end=min(invoice.period_end, max(now, invoice.period_start + timedelta(microseconds=1))),
            project_names=dict(organization.projects.values_list("pk", "name")),
            **{name: getattr(statement, name) for name in (*STORED_FIELDS, "total")},
        )
        if not organization.deleted_at:
            DraftInvoices(organization).get_or_create(max(now, invoice.period_end))
        if invoice.credits:
            entry = {"amount": -invoice.credits, "reason": f"Used for {invoice}"}
            organization.credits.create(**entry, invoice=invoice, actor=actor)
        if invoice.total:
            _email_owners(invoice, f"{invoice} from Kimo")
        elif invoice.credits:
            invoice.transition_to(Invoice.pay, reason="Settled by credit", actor=actor)


def skip_invoice_numbers(last_issued: int) -> None:
    """Make sure that the next invoice gets a higher number than `last_issued`."""
    Counter.objects.get_or_create(name="invoices", defaults={"used": 0})
    Counter.objects.filter(name="invoices", used__lt=last_issued).update(used=last_issued)


def pay_invoice(invoice: Invoice, *, actor: str, reason: str = "") -> None:
    """Record an invoice as paid. Raises InvalidTransition if it is not owed, or its card is being charged."""
    with lock_invoice(invoice):
        invoice.transition_to(Invoice.pay, reason=reason or "Staff recorded its payment", actor=actor)


def void_invoice(invoice: Invoice, *, actor: str, reason: str) -> None:
    """Void a finalized invoice, refund the credit it used, and stop counting its usage against spend caps.

    The invoice keeps its number and usage. Raises InvalidTransition in any other state.
    """
    if not reason.strip():
        raise Invalid.field("reason", "Say why the invoice is void.")
    with lock_invoice(invoice) as organization:
        invoice.transition_to(Invoice.void, reason=reason, actor=actor)
        by_month = invoice.usage.annotate(month=TruncMonth("started_at")).values_list("project", "month")
        sums = by_month.annotate(reversal=-Sum(F("quantity") * F("unit_price")))
        caps.add_spend(organization, {(project_id, month): reversal for project_id, month, reversal in sums})
        caps.enforce_caps(organization, actor=actor)
        if invoice.credits:
            entry = {"amount": invoice.credits, "reason": f"{invoice} is void"}
            organization.credits.create(**entry, invoice=invoice, actor=actor)


def write_off_invoice(invoice: Invoice, *, actor: str, reason: str) -> None:
    """Give up on a past-due invoice, and record a credit note for its total. Its usage still counts as spend.

    Raises InvalidTransition in any other state, or while its card is being charged.
    """
    with lock_invoice(invoice):
        invoice.transition_to(Invoice.write_off, reason=reason, actor=actor)
        number = invoice.number  # A count of its own could repeat a number after a restore.
        assert number
        CreditNote.objects.create(
            invoice=invoice, number=number, amount=invoice.total, reason=reason, actor=actor
        )


def mark_past_due(invoice: Invoice, *, actor: str, reason: str) -> None:
    """Mark a finalized invoice as past due and email the owners. Does nothing in any other state."""
    with lock_invoice(invoice):
        if invoice.state == Invoice.State.FINALIZED:
            invoice.transition_to(Invoice.mark_past_due, reason=reason, actor=actor)
            _email_owners(invoice, f"{invoice} from Kimo is past due")


def apply_deadlines(organization_id: str, actor: str) -> None:
    """Apply the deadline of each of the organization's invoices that is due, the earliest first."""
    for invoice in deadlines.due(Invoice.objects.filter(organization=organization_id)):
        with log_errors(invoice.pk):
            apply_deadline(invoice)


def apply_deadline(invoice: Invoice) -> None:
    """If the invoice is due: finalize a draft, charge its card, or mark it past due, or paid if zero."""
    with lock_invoice(invoice):
        if not invoice.due_at or invoice.due_at > timezone.now():
            return
        if invoice.is_draft:
            finalize_invoice(invoice, actor=ACTOR, reason="Its period has ended")
        elif invoice.pay_by and invoice.due_at < invoice.pay_by:
            invoice.update_if_current(due_at=invoice.pay_by)
            signals.invoice_chargeable.send(Invoice, invoice=invoice, actor=ACTOR)
        elif invoice.total:
            mark_past_due(invoice, actor=ACTOR, reason=f"It was not paid by {invoice.pay_by:%Y-%m-%d}")
        else:
            pay_invoice(invoice, actor=ACTOR, reason="Nothing was owed")


@transaction.atomic
def grant_credit(organization_id: str, amount: Decimal, *, reason: str, actor: str) -> Credit:
    """Add an entry to the organization's credit ledger. A negative amount takes back unused credit.

    Raises Invalid if the amount is 0, has too many decimal places, or would make the balance negative.
    """
    organization = lock_organization(organization_id)
    if not amount or amount != money.round_to_currency(amount):
        raise Invalid.field("amount", "Must be a whole number of the currency's smallest unit, and not 0.")
    if (balance := reports.get_credit_balance(organization_id)) + amount < 0:
        raise Invalid.field("amount", f"Only {money.format_with_currency(balance)} is left to take back.")
    return organization.credits.create(amount=amount, reason=reason, actor=actor)


def set_price(meter: str, unit_price: Decimal, starts_at: datetime | None = None, *, actor: str) -> Price:
    """Set a meter's price from `starts_at` or from now, replacing a price that starts at the same instant."""
    now = timezone.now()
    if starts_at and starts_at < now - PRICE_START_GRACE:
        raise Invalid.field("starts_at", "That time has passed, and a price cannot change the past.")
    terms = {"unit_price": unit_price, "set_by": actor}
    return Price.objects.update_or_create(terms, meter=meter, starts_at=max(starts_at or now, now))[0]


def correct_price(price: Price, *, unit_price: Decimal, actor: str) -> Price:
    """Change the amount of a price that starts in the future, and return it. No other price changes.

    Raises Invalid for a negative amount, and InvalidTransition if the price has started or been withdrawn.
    """
    if unit_price < 0:
        raise Invalid.field("unit_price", "A price cannot be negative.")
    coming = Price.objects.filter(pk=price.pk, starts_at__gt=timezone.now())
    if not coming.update(unit_price=unit_price, set_by=actor):
        cause = "has started, so it stays on record" if price.has_started else "has been withdrawn"
        raise InvalidTransition(f"This price {cause}. Set a new one.")
    price.unit_price, price.set_by = unit_price, actor
    return price


def withdraw_price(price: Price) -> None:
    """Delete a price that starts in the future. Raises InvalidTransition if it has started."""
    if not Price.objects.filter(pk=price.pk, starts_at__gt=timezone.now()).delete()[0]:
        raise InvalidTransition("This price has started, so it stays on record. Set a new one.")


@contextmanager
def lock_invoice(invoice: Invoice) -> Iterator[Organization]:
    """In a transaction, lock the invoice's organization, reload the invoice, and yield the organization."""
    with transaction.atomic():
        organization = lock_organization(invoice.organization_id)
        invoice.refresh_from_db()
        invoice.organization = organization
        yield organization


def _email_owners(invoice: Invoice, subject: str) -> None:
    """Email the organization's owners the invoice's total, its PDF and a link to its page."""
    total = f"{money.format_amount(invoice.total)} {invoice.currency}"
    url = console_urls.object_url(invoice)
    body = render_to_string("email/invoice.txt", {"invoice": invoice, "total": total, "url": url})
    mail.queue_mail(invoice.organization.get_owner_emails(), subject, body, attached_id=invoice.pk)
