"""An organization's card. It is entered on Stripe's own page, and Kimo hears of it by a webhook."""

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
from projects.models import Organization, hold_organization

NO_CARD = {"payment_method": "", "card": None}


def page_to_save(organization: Organization, return_url: str = "") -> str:
    success_url, cancel_url = (
        return_url or settings.PUBLIC_URL.geturl() + reverse("back-from-stripe", args=[outcome])
        for outcome in ("saved", "cancelled")
    )
    if customer := Customer.objects.filter(organization=organization).first():
        with suppress(provider.NoSuchCustomer):
            return provider.card_page(customer.stripe_id, success_url, cancel_url)
        Customer.objects.filter(stripe_id=customer.stripe_id).delete()
    # Of two that race, one leaves Stripe a customer that is never used.
    made = {"stripe_id": provider.create_customer(organization)}
    customer, _ = Customer.objects.get_or_create(made, organization=organization)
    return provider.card_page(customer.stripe_id, success_url, cancel_url)


def take(customer_id: str, setup_intent_id: str, saved_at: datetime) -> None:
    """The card that was saved last counts, in whatever order Kimo hears. It is tried on all that is owed."""
    older = Customer.objects.filter(
        Q(card_changed_at=None) | Q(card_changed_at__lt=saved_at), stripe_id=customer_id
    )
    if not (customer := older.first()) or not (saved := provider.saved_card(setup_intent_id, customer_id)):
        return
    with transaction.atomic():
        organization = hold_organization(customer.pk)
        if older.update(**saved._asdict(), card_changed_at=saved_at):
            for invoice in organization.invoices.filter(state__in=OWED_STATES):
                lifecycle.charge_if_possible(invoice, actor="stripe")


def remove(organization: Organization) -> None:
    customer = Customer.objects.filter(organization=organization).exclude(payment_method="").first()
    if customer is None:
        raise NotFound("No card has been saved.")
    with suppress(provider.Refused):  # It has been removed at Stripe already.
        provider.detach(customer.payment_method)
    Customer.objects.filter(pk=customer.pk, payment_method=customer.payment_method).update(
        **NO_CARD, card_changed_at=timezone.now()
    )


def forget(payment_method: str) -> None:
    Customer.objects.filter(payment_method=payment_method).update(**NO_CARD)
