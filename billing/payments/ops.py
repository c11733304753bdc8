"""Recovers from Stripe the charges that a restored database has lost."""

from collections.abc import Iterator
from typing import Any

from django.conf import settings
from django.db.models import Min

from billing import lifecycle as invoices
from billing.models import OWED_STATES, Invoice
from billing.payments.models import Charge, Customer
from kimo.core.models import Email
from kimo.ops.restore import Restore

UNPAID_STATES = (Invoice.State.DRAFT, *OWED_STATES)


def finish_restore(restore: Restore) -> Iterator[str]:
    """Give each unpaid invoice its latest intent at Stripe as its pending charge, to avoid a second charge.

    Skips the invoice numbers that Stripe has seen, finalizes drafts that were charged, and yields notes.
    """
    since = Invoice.objects.filter(state__in=UNPAID_STATES).aggregate(at=Min("period_start"))["at"]
    if not (settings.STRIPE and since):
        return
    from billing.payments import (
        stripe_client,
    )  # Stripe's library is too large for each process that loads this.

    intents, actor = stripe_client.list_confirmed_intents(since), restore.actor
    numbers = ((each.description or "").rpartition(" ")[2] for each in intents)
    invoices.skip_invoice_numbers(max(map(int, filter(str.isdecimal, numbers)), default=0))
    latest = {each.invoice_id: each for each in reversed(intents)}
    for invoice in Invoice.objects.filter(pk__in=latest, state__in=UNPAID_STATES).order_by("period_start"):
        intent = latest[invoice.pk]
        if invoice.charges.filter(payment_intent=intent.payment_intent).exists():
            continue
        if invoice.is_draft:
            invoices.finalize_invoice(invoice, actor=actor, reason=f"It was issued as {intent.description}")
            # The owners got the invoice's email before the restore.
            Email.objects.filter(subject__startswith=f"{invoice} ").delete()
        if invoice.is_owed:
            _adopt_intent(invoice, intent, actor)
        yield f"The invoice {invoice.pk} takes the outcome of {intent.payment_intent}, and no new charge."


def _adopt_intent(invoice: Invoice, intent: Any, actor: str) -> None:
    """Store a confirmed intent on the invoice's pending charge, and create that charge if there is none."""
    # The charge names the current card, because one that fails with any other card is tried again.
    card = Customer.objects.filter(organization=invoice.organization_id).values_list("payment_method").first()
    columns = {
        "payment_intent": intent.payment_intent,
        "stripe_customer": intent.stripe_customer or "",
        "payment_method": card[0] if card else "",
    }
    if pending := invoice.charges.filter(state=Charge.State.PENDING).first():
        pending.update_if_current(**columns)
    else:
        Charge(invoice=invoice, **columns).save_new(reason="Found at Stripe", actor=actor)
