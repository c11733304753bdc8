import threading

from celery import shared_task
from celery.signals import worker_shutting_down
from django.db import transaction
from django.utils import timezone

from kimo.core.models import Change
from kimo.core.tasks import enqueue, postponed_by_outages
from projects.webhooks.models import KEPT_FOR, Delivery, Event, due_deliveries

FORGOTTEN_AT_ONCE = 1000

# A worker that is asked to stop does not wait for a slow receiver. The attempt is made again.
stopping = threading.Event()
worker_shutting_down.connect(lambda **_: stopping.set(), weak=False)


@shared_task
def send(webhook_id: str) -> None:
    # Imported here, so that only the process that sends carries an HTTP client.
    from projects.webhooks.courier import Courier

    with postponed_by_outages(webhook_id):
        if _has_due(webhook_id) and Courier(webhook_id).take_turn(stopping) and _has_due(webhook_id):
            enqueue(send, webhook_id)


def _has_due(webhook_id: str) -> bool:
    return due_deliveries().filter(webhook=webhook_id).exists()


def queue_due() -> None:
    unattended = due_deliveries().filter(webhook__leased_until__lte=timezone.now())
    for webhook_id in unattended.values_list("webhook", flat=True).distinct():
        enqueue(send, webhook_id)


@shared_task
def forget_old_events() -> None:
    """With their deliveries and attempts. One that is still on its way is kept."""
    old = Event.objects.filter(created_at__lt=timezone.now() - KEPT_FOR)
    ended = old.exclude(deliveries__state=Delivery.State.PENDING)
    while ids := list(ended.values_list("pk", flat=True)[:FORGOTTEN_AT_ONCE]):
        with transaction.atomic():
            Change.objects.filter(subject__in=Delivery.objects.filter(event__in=ids).values("pk")).delete()
            Event.objects.filter(pk__in=ids).delete()
