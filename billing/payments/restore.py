"""After a restore, Stripe knows of charges that the database has lost."""

from collections.abc import Iterator, Sequence

from django.conf import settings
from django.db.models import Min

from billing import lifecycle as invoices
from billing.models import OWED_STATES, Invoice
from billing.payments import provider
from billing.payments.models import Charge, Customer
from kimo.core.models import Email

UNSETTLED = (Invoice.State.DRAFT, *OWED_STATES)


def survey() -> list[provider.Attempt]:
    since = Invoice.objects.filter(state__in=UNSETTLED).aggregate(at=Min("period_start"))["at"]
    return provider.attempts_since(since) if settings.STRIPE and since else []


def last_number(attempts: Sequence[provider.Attempt]) -> int:
    words = ((each.description or "").rpartition(" ")[2] for each in attempts)
    return max(map(int, filter(str.isdecimal, words)), default=0)


def follow(attempts: Sequence[provider.Attempt], *, actor: str) -> Iterator[str]:
    """An invoice's last attempt becomes its pending charge, so the collector reads it and makes no other."""
    latest = {each.invoice_id: each for each in reversed(attempts)}
    for invoice in Invoice.objects.filter(pk__in=latest, state__in=UNSETTLED).order_by("period_start"):
        attempt = latest[invoice.pk]
        if invoice.charges.filter(payment_intent=attempt.payment_intent).exists():
            continue
        if invoice.is_draft:
            invoices.finalize(invoice, actor=actor, reason=f"It was issued as {attempt.description}")
            Email.objects.filter(subject__startswith=f"{invoice} ").delete()  # Its owners have had that one.
        if invoice.is_owed:
            _adopt(invoice, attempt, actor)
        yield f"The invoice {invoice.pk} takes the outcome of {attempt.payment_intent}, and no new charge."


def _adopt(invoice: Invoice, attempt: provider.Attempt, actor: str) -> None:
    # With another card than the present one, a charge that has failed would be tried again.
    card = Customer.objects.filter(organization=invoice.organization_id).values_list("payment_method").first()
    facts = {
        "payment_intent": attempt.payment_intent,
        "stripe_customer": attempt.stripe_customer or "",
        "payment_method": card[0] if card else "",
    }
    if pending := invoice.charges.filter(state=Charge.State.PENDING).first():
        pending.amend(**facts)
    else:
        Charge(invoice=invoice, **facts).begin(reason="Found at Stripe", actor=actor)
