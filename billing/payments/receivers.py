from typing import Any

from django.conf import settings
from django.dispatch import receiver

from billing.models import Invoice
from billing.payments import lifecycle
from billing.signals import invoice_chargeable
from kimo.core.models import Change
from kimo.core.signals import state_changed


@receiver(state_changed, sender=Invoice)
def start_or_cancel_charge(instance: Invoice, change: Change, **_: Any) -> None:
    """Charge a finalized invoice if there is no delay, and cancel its pending charge once nothing is owed."""
    if change.target == Invoice.State.FINALIZED and settings.STRIPE:
        lifecycle.charge_if_possible(instance, actor=change.actor)
    elif change.target in (Invoice.State.PAID, Invoice.State.VOID, Invoice.State.WRITTEN_OFF):
        lifecycle.cancel_pending_charges(instance, actor=change.actor)


@receiver(invoice_chargeable)
def start_charge(invoice: Invoice, actor: str, **_: Any) -> None:
    lifecycle.charge_if_possible(invoice, actor=actor)
