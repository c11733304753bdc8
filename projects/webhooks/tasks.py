import threading

from celery import shared_task
from celery.signals import worker_shutting_down
from django.utils import timezone

from kimo.core.scheduling.tasks import enqueue, postponed_by_outages
from projects.webhooks.models import due_deliveries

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
