"""After a restore, Stripe knows of charges that the database has lost."""

from collections.abc import Iterator
from typing import Any

from django.conf import settings
from django.db.models import Min

from billing import lifecycle as invoices
from billing.models import OWED_STATES, Invoice
from billing.payments.models import Charge, Customer
from kimo.core.models import Email
from kimo.ops.restore import Restore

UNSETTLED = (Invoice.State.DRAFT, *OWED_STATES)


def after_restore(restore: Restore) -> Iterator[str]:
    """Make each unsettled invoice's last attempt at Stripe its pending charge, so that no other is made."""
    since = Invoice.objects.filter(state__in=UNSETTLED).aggregate(at=Min("period_start"))["at"]
    if not (settings.STRIPE and since):
        return
    from billing.payments import provider  # Stripe's library is too large for each process that loads this.

    attempts, actor = provider.attempts_since(since), restore.actor
    numbers = ((each.description or "").rpartition(" ")[2] for each in attempts)
    invoices.skip_invoice_numbers(max(map(int, filter(str.isdecimal, numbers)), default=0))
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


def _adopt(invoice: Invoice, attempt: Any, actor: str) -> None:
    # With another card than the present one, a charge that has failed would be tried again.
    card = Customer.objects.filter(organization=invoice.organization_id).values_list("payment_method").first()
    facts = {
        "payment_intent": attempt.payment_intent,
        "stripe_customer": attempt.stripe_customer or "",
        "payment_method": card[0] if card else "",
    }
    if pending := invoice.charges.filter(state=Charge.State.PENDING).first():
        pending.update_if_current(**facts)
    else:
        Charge(invoice=invoice, **facts).save_new(reason="Found at Stripe", actor=actor)
