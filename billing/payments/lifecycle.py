"""The operations on cards and charges.

A card is entered on Stripe's page, and reported by webhook. A charge is only written to the database, and the
collector then calls Stripe. `stripe_client` is imported late, so only a process that needs the SDK loads it.
"""

from contextlib import suppress
from datetime import datetime

from django.conf import settings
from django.db import transaction
from django.db.models import Q
from django.urls import reverse
from django.utils import timezone

from billing.lifecycle import lock_invoice
from billing.models import OWED_STATES, Invoice
from billing.payments.models import Charge, Customer
from kimo.core.errors import InvalidTransition, NotFound
from kimo.core.scheduling.controllers import enqueue_reconcile
from projects.models import Organization, lock_organization

State = Charge.State
NO_CARD = {"payment_method": "", "card": None}


class PaymentsNotSetUp(InvalidTransition):
    code = "payments_not_set_up"


def require_stripe() -> None:
    if not settings.STRIPE:
        raise PaymentsNotSetUp("Card payments are off, as KIMO_STRIPE_KEY is not set. Staff record payments.")


def start_card_setup(organization: Organization, return_url: str) -> str:
    """Return the URL of a Stripe page for entering a card. Creates a Stripe customer if there is none."""
    from billing.payments import stripe_client

    success_url, cancel_url = (
        return_url or settings.PUBLIC_URL.geturl() + reverse("back-from-stripe", args=[outcome])
        for outcome in ("saved", "cancelled")
    )
    if customer := Customer.objects.filter(organization=organization).first():
        with suppress(stripe_client.NoSuchCustomer):
            return stripe_client.create_setup_url(customer.stripe_id, success_url, cancel_url)
        Customer.objects.filter(stripe_id=customer.stripe_id).delete()
    # If two requests race, one of them leaves an unused customer at Stripe.
    defaults = {"stripe_id": stripe_client.create_customer(organization)}
    customer, _ = Customer.objects.get_or_create(defaults, organization=organization)
    return stripe_client.create_setup_url(customer.stripe_id, success_url, cancel_url)


def save_card(customer_id: str, setup_intent_id: str, saved_at: datetime) -> None:
    """Store a setup intent's card, unless the card changed after `saved_at`, and charge unpaid invoices."""
    from billing.payments import stripe_client

    is_older = Q(card_changed_at=None) | Q(card_changed_at__lt=saved_at)
    outdated = Customer.objects.filter(is_older, stripe_id=customer_id)
    if not (customer := outdated.first()) or not (
        saved := stripe_client.get_card(setup_intent_id, customer_id)
    ):
        return
    with transaction.atomic():
        organization = lock_organization(customer.pk)
        if outdated.update(**saved._asdict(), card_changed_at=saved_at):
            for invoice in organization.invoices.filter(state__in=OWED_STATES):
                charge_if_possible(invoice, actor="stripe")


def remove_card(organization: Organization) -> None:
    """Detach the organization's card at Stripe and forget it. Raises NotFound if no card is saved."""
    from billing.payments import stripe_client

    customer = Customer.objects.filter(organization=organization).exclude(payment_method="").first()
    if customer is None:
        raise NotFound("No card has been saved.")
    with suppress(stripe_client.StripeRejected):  # It has been removed at Stripe already.
        stripe_client.detach_card(customer.payment_method)
    unchanged = Customer.objects.filter(pk=customer.pk, payment_method=customer.payment_method)
    unchanged.update(**NO_CARD, card_changed_at=timezone.now())


def forget_card(payment_method: str) -> None:
    """Clear a card that has been detached at Stripe from the customer that has it."""
    Customer.objects.filter(payment_method=payment_method).update(**NO_CARD)


def create_charge(invoice: Invoice, *, actor: str) -> Charge:
    """Create a pending charge of the invoice to the saved card, and queue its collection.

    Raises InvalidTransition without Stripe, a card or an amount owed, before `charge_at`, or if a charge
    is already pending.
    """
    require_stripe()
    with lock_invoice(invoice) as organization:
        customer = Customer.objects.filter(organization=organization).exclude(payment_method="").first()
        if not (invoice.is_owed and invoice.total):
            raise InvalidTransition(f"Nothing is owed: the invoice is {invoice.state}, for {invoice.total}.")
        if customer is None:
            raise InvalidTransition(
                "No card has been saved. An owner can save one on the organization's page."
            )
        if invoice.charge_at and invoice.charge_at > timezone.now():
            raise InvalidTransition(
                f"Staff can still void it. Its card is charged at {invoice.charge_at:%Y-%m-%d %H:%M} UTC."
            )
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
