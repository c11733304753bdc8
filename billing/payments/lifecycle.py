"""What can be done to a charge. None of it calls Stripe: the collector does."""

from contextlib import suppress

from django.conf import settings
from django.utils import timezone

from billing.lifecycle import holding
from billing.models import Invoice
from billing.payments.models import Charge, Customer
from kimo.core.errors import InvalidTransition
from kimo.core.scheduling.controllers import enqueue_reconcile

State = Charge.State


class NotSetUp(InvalidTransition):
    code = "payments_not_set_up"


def require_stripe() -> None:
    if not settings.STRIPE:
        raise NotSetUp("This Kimo takes no cards, since KIMO_STRIPE_KEY is not set. Staff record payments.")


def charge(invoice: Invoice, *, actor: str) -> Charge:
    require_stripe()
    with holding(invoice) as organization:
        customer = Customer.objects.filter(organization=organization).exclude(payment_method="").first()
        if not (invoice.is_owed and invoice.total):
            raise InvalidTransition(
                f"Nothing is owed for this invoice: it is {invoice.state}, for {invoice.total}."
            )
        if customer is None:
            raise InvalidTransition("No card has been saved. POST /card:save gives the page for that.")
        if invoice.charges.filter(state=State.PENDING).exists():
            raise InvalidTransition("This invoice is being charged already.")
        made = Charge(
            invoice=invoice, stripe_customer=customer.stripe_id, payment_method=customer.payment_method
        ).save_new(reason="Queued", actor=actor)
        enqueue_reconcile("charge", made.pk)
    return made


def charge_if_possible(invoice: Invoice, *, actor: str) -> None:
    with suppress(InvalidTransition):
        charge(invoice, actor=actor)


def call_off(invoice: Invoice, *, actor: str) -> None:
    """In the transaction that settles it in another way, which this undoes if money may be on its way."""
    for pending in invoice.charges.filter(state=State.PENDING):
        if pending.payment_intent or not pending.transition_to(
            Charge.fail, reason=f"Its invoice is {invoice.state}", actor=actor
        ):
            raise InvalidTransition(
                f"Its card is being charged ({pending.reason}). Try again once that has ended."
            )


def abandon(pending: Charge, *, actor: str, reason: str) -> None:
    """For staff who have seen at Stripe what Kimo cannot."""
    with holding(pending.invoice):
        pending.retry_on_conflict(lambda: pending.transition_to(Charge.fail, reason=reason, actor=actor))


def hurry(payment_intent: str) -> None:
    """Stripe has news of it. What that is, the collector asks Stripe itself."""
    for pending in Charge.objects.filter(payment_intent=payment_intent, state=State.PENDING):
        pending.update_if_current(due_at=timezone.now())
        enqueue_reconcile("charge", pending.pk)
