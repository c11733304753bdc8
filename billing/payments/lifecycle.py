"""The operations on charges. They only write to the database: the collector then calls Stripe."""

from contextlib import suppress

from django.conf import settings
from django.utils import timezone

from billing.lifecycle import lock_invoice
from billing.models import Invoice
from billing.payments.models import Charge, Customer
from kimo.core.errors import InvalidTransition
from kimo.core.scheduling.controllers import enqueue_reconcile

State = Charge.State


class PaymentsNotSetUp(InvalidTransition):
    code = "payments_not_set_up"


def require_stripe() -> None:
    if not settings.STRIPE:
        raise PaymentsNotSetUp("Card payments are off, as KIMO_STRIPE_KEY is not set. Staff record payments.")


def create_charge(invoice: Invoice, *, actor: str) -> Charge:
    """Create a pending charge of the invoice to the saved card, and queue its collection.

    Raises InvalidTransition without Stripe, a card or an amount owed, or if a charge is already pending.
    """
    require_stripe()
    with lock_invoice(invoice) as organization:
        customer = Customer.objects.filter(organization=organization).exclude(payment_method="").first()
        if not (invoice.is_owed and invoice.total):
            raise InvalidTransition(f"Nothing is owed: the invoice is {invoice.state}, for {invoice.total}.")
        if customer is None:
            raise InvalidTransition("No card has been saved. POST /card:save gives the page for that.")
        if invoice.charges.filter(state=State.PENDING).exists():
            raise InvalidTransition("This invoice is being charged already.")
        charge = Charge(
            invoice=invoice, stripe_customer=customer.stripe_id, payment_method=customer.payment_method
        ).save_new(reason="Queued", actor=actor)
        enqueue_reconcile("charge", charge.pk)
    return charge


def charge_if_possible(invoice: Invoice, *, actor: str) -> None:
    with suppress(InvalidTransition):
        create_charge(invoice, actor=actor)


def cancel_pending_charges(invoice: Invoice, *, actor: str) -> None:
    """Fail the invoice's pending charge, in the transaction that pays or voids the invoice by other means.

    Raises InvalidTransition, which rolls that back, if the charge has reached Stripe and may take money.
    """
    reason = f"Its invoice is {invoice.state}"
    for charge in invoice.charges.filter(state=State.PENDING):
        if charge.payment_intent or not charge.transition_to(Charge.fail, reason=reason, actor=actor):
            raise InvalidTransition(f"The card is being charged ({charge.reason}). Try again afterwards.")


def abandon_charge(charge: Charge, *, actor: str, reason: str) -> None:
    """Fail a pending charge without calling Stripe, for staff who have checked its outcome there."""
    with lock_invoice(charge.invoice):
        charge.transition_with_retry(Charge.fail, reason=reason, actor=actor)


def recheck_charge(payment_intent: str) -> None:
    """Make this PaymentIntent's pending charge due now, so that the collector asks Stripe for its status."""
    for charge in Charge.objects.filter(payment_intent=payment_intent, state=State.PENDING):
        charge.update_if_current(due_at=timezone.now())
        enqueue_reconcile("charge", charge.pk)
