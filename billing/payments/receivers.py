from typing import Any

from django.conf import settings
from django.dispatch import receiver
from django.utils import timezone

from billing.models import Invoice
from billing.payments import lifecycle, tasks
from billing.payments.models import Charge
from billing.signals import books_kept
from kimo.core.models import Change
from kimo.core.scheduling.tasks import enqueue
from kimo.core.signals import changed


@receiver(changed, sender=Invoice)
def follow_invoice(instance: Invoice, change: Change, **_: Any) -> None:
    if change.target == Invoice.State.FINALIZED and settings.STRIPE:
        lifecycle.charge_if_possible(instance, actor=change.actor)
    elif change.target in (Invoice.State.PAID, Invoice.State.VOID):
        lifecycle.call_off(instance, actor=change.actor)


@receiver(books_kept)
def queue_due_charges(**_: Any) -> None:
    for charge_id in Charge.objects.filter(due_at__lte=timezone.now()).values_list("pk", flat=True):
        enqueue(tasks.collect, charge_id)
