"""The console's buttons for cards, which the pages of organizations and invoices have."""

from collections.abc import Callable
from typing import Any

from django.conf import settings

from billing.models import Invoice
from billing.payments import lifecycle
from billing.payments.models import Customer
from kimo.console.actions import Button, OwnerAction
from kimo.console.links import detail_url
from projects.access import Scope
from projects.models import Organization


def is_offered() -> bool:
    """Return whether this installation takes cards."""
    return bool(settings.STRIPE)


def find_card(organization_id: str) -> dict[str, Any] | None:
    """Return the brand, last digits and expiry of the organization's saved card, or None if it has none."""
    return Customer.objects.filter(organization=organization_id).values_list("card", flat=True).first()


def describe(organization_id: str) -> str:
    """Return the saved card as text for people."""
    if not (card := find_card(organization_id)):
        return "None is saved"
    if not card.get("last4"):
        return "A payment method is saved"
    return "{} ending in {last4}, valid until {exp_month}/{exp_year}".format(
        str(card["brand"]).title(), **card
    )


def save_button(when: Callable[[Any], bool] = lambda organization: not organization.deleted_at) -> Button:
    """Return a button for an organization or an invoice, which leads to Stripe and then back to that page."""

    @OwnerAction(
        "Save a card",
        "You enter it on Stripe's page. It replaces any saved card, and unpaid invoices are charged to it.",
        when=lambda instance: is_offered() and when(instance),
        submit_label="Go to Stripe",
        repeatable=True,
    )
    def save_card(admin: Any, instance: Any, scope: Scope) -> str:
        return_url = settings.PUBLIC_URL.geturl() + detail_url(instance)
        return lifecycle.start_card_setup(getattr(instance, "organization", instance), return_url)

    return save_card


@OwnerAction(
    "Remove card",
    lambda organization: (
        f"{describe(organization.pk)}. It is removed, and invoices are no longer charged to it."
    ),
    when=lambda organization: is_offered() and bool(find_card(organization.pk)),
    danger=True,
    repeatable=True,
)
def remove_button(admin: Any, organization: Organization, scope: Scope) -> None:
    lifecycle.remove_card(organization)


def can_be_charged(invoice: Invoice) -> bool:
    return is_offered() and invoice.is_owed and bool(find_card(invoice.organization_id))


charge_button = OwnerAction(
    "Charge card",
    lambda invoice: f"Kimo tries the saved card again: {describe(invoice.organization_id)}.",
    when=can_be_charged,
).calls(lifecycle.create_charge)
