from typing import Any

from django.conf import settings
from django.dispatch import receiver

from billing.models import Invoice
from billing.payments import lifecycle
from kimo.core.models import Change
from kimo.core.signals import state_changed


@receiver(state_changed, sender=Invoice)
def start_or_cancel_charge(instance: Invoice, change: Change, **_: Any) -> None:
    """Charge an invoice when it is finalized, and cancel its pending charge when it is paid or voided."""
    if change.target == Invoice.State.FINALIZED and settings.STRIPE:
        lifecycle.charge_if_possible(instance, actor=change.actor)
    elif change.target in (Invoice.State.PAID, Invoice.State.VOID):
        lifecycle.cancel_pending_charges(instance, actor=change.actor)
