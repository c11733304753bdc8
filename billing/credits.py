"""The ledger of credit. Entries are only ever added."""

from decimal import Decimal

from django.db import transaction
from django.db.models import Sum

from billing.models import Credit
from kimo.core import money
from kimo.core.errors import Invalid
from projects.models import hold_organization


def balance(organization_id: str) -> Decimal:
    entries = Credit.objects.filter(organization=organization_id)
    return entries.aggregate(total=Sum("amount", default=0))["total"]


@transaction.atomic
def grant(organization_id: str, amount: Decimal, *, reason: str, actor: str) -> Credit:
    """A negative amount takes back what has not been used."""
    organization = hold_organization(organization_id)
    if not amount or amount != money.rounded(amount):
        raise Invalid.field("amount", "Must be a whole number of the currency's smallest unit, and not 0.")
    if (left := balance(organization_id)) + amount < 0:
        raise Invalid.field("amount", f"Only {money.shown(left)} is left to take back.")
    return organization.credits.create(amount=amount, reason=reason, actor=actor)
