"""The operations on an organization's card, which is entered on Stripe's page and reported by webhook."""

from contextlib import suppress
from datetime import datetime

from django.conf import settings
from django.db import transaction
from django.db.models import Q
from django.urls import reverse
from django.utils import timezone

from billing.models import OWED_STATES
from billing.payments import lifecycle, provider
from billing.payments.models import Customer
from kimo.core.errors import NotFound
from projects.models import Organization, lock_organization

NO_CARD = {"payment_method": "", "card": None}


def start_card_setup(organization: Organization, return_url: str) -> str:
    """Return the URL of a Stripe page for entering a card. Creates a Stripe customer if there is none."""
    success_url, cancel_url = (
        return_url or settings.PUBLIC_URL.geturl() + reverse("back-from-stripe", args=[outcome])
        for outcome in ("saved", "cancelled")
    )
    if customer := Customer.objects.filter(organization=organization).first():
        with suppress(provider.NoSuchCustomer):
            return provider.create_setup_url(customer.stripe_id, success_url, cancel_url)
        Customer.objects.filter(stripe_id=customer.stripe_id).delete()
    # If two requests race, one of them leaves an unused customer at Stripe.
    defaults = {"stripe_id": provider.create_customer(organization)}
    customer, _ = Customer.objects.get_or_create(defaults, organization=organization)
    return provider.create_setup_url(customer.stripe_id, success_url, cancel_url)


def save_card(customer_id: str, setup_intent_id: str, saved_at: datetime) -> None:
    """Store a setup intent's card, unless the card changed after `saved_at`, and charge unpaid invoices."""
    is_older = Q(card_changed_at=None) | Q(card_changed_at__lt=saved_at)
    outdated = Customer.objects.filter(is_older, stripe_id=customer_id)
    if not (customer := outdated.first()) or not (saved := provider.get_card(setup_intent_id, customer_id)):
        return
    with transaction.atomic():
        organization = lock_organization(customer.pk)
        if outdated.update(**saved._asdict(), card_changed_at=saved_at):
            for invoice in organization.invoices.filter(state__in=OWED_STATES):
                lifecycle.charge_if_possible(invoice, actor="stripe")


def remove_card(organization: Organization) -> None:
    """Detach the organization's card at Stripe and forget it. Raises NotFound if no card is saved."""
    customer = Customer.objects.filter(organization=organization).exclude(payment_method="").first()
    if customer is None:
        raise NotFound("No card has been saved.")
    with suppress(provider.StripeRejected):  # It has been removed at Stripe already.
        provider.detach_card(customer.payment_method)
    unchanged = Customer.objects.filter(pk=customer.pk, payment_method=customer.payment_method)
    unchanged.update(**NO_CARD, card_changed_at=timezone.now())


def forget_card(payment_method: str) -> None:
    """Clear a card that has been detached at Stripe from the customer that has it."""
    Customer.objects.filter(payment_method=payment_method).update(**NO_CARD)
