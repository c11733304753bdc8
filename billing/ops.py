"""Retention, restore and set-up for billing. Usage and invoices are never deleted."""

from collections.abc import Iterator
from datetime import timedelta

from django.conf import settings
from django.contrib.auth.models import Group, Permission
from django.db.models import F, Q
from django.db.models.functions import Least
from django.utils import timezone

from billing import example_prices
from billing.lifecycle import create_first_draft, skip_invoice_numbers
from billing.models import BillingInterval, Invoice
from kimo.ops.restore import Restore
from kimo.ops.retention import Rule, older_than
from projects.models import Organization

RETENTION_RULES = [Rule(BillingInterval, older_than("ended_at", due_at=None))]


def after_restore(restore: Restore) -> Iterator[str]:
    """Charge nothing for the time since the backup, in which anything may have ended or been invoiced."""
    BillingInterval.objects.filter(ended_at=None).update(started_at=timezone.now())
    skip_invoice_numbers(restore.last_invoice)
    # Staff may have voided these since, so they get the time to do that again.
    charge_at = timezone.now() + timedelta(seconds=settings.CHARGE_DELAY_S)
    uncharged = Invoice.objects.filter(state=Invoice.State.FINALIZED, due_at__lt=F("pay_by"))
    for invoice in uncharged:
        yield f"{invoice} is not charged before {charge_at:%Y-%m-%d %H:%M} UTC. Void it if it was voided."
    uncharged.update(due_at=Least(F("pay_by"), charge_at))


def set_up(demo_organization: Organization | None) -> None:
    """Add what is missing of the example prices, the group for billing staff, and first draft invoices."""
    example_prices.add_example_prices()
    group, is_new = Group.objects.get_or_create(name="Billing staff")
    if is_new:
        permissions = Q(content_type__app_label__in=["billing", "payments"]) | Q(codename="view_organization")
        group.permissions.set(Permission.objects.filter(permissions))
    for organization in Organization.objects.filter(invoices=None):
        create_first_draft(organization.pk)
