import threading

from celery.signals import worker_shutting_down

from kimo.core.observability.heartbeats import COURIER
from kimo.core.scheduling.controllers import Controller, register
from projects.webhooks.models import Delivery

# A courier that is asked to stop does not wait for a slow receiver. The attempt is made again.
stopping = threading.Event()
worker_shutting_down.connect(lambda **_: stopping.set(), weak=False)


def reconcile(webhook_id: str, actor: str) -> None:
    from projects.webhooks.courier import send_due  # Only the courier should load the HTTP client.

    send_due(webhook_id, stopping)


register(
    Controller(
        name="delivery",
        reconcile=reconcile,
        process=COURIER,
        rows=Delivery.objects.filter(state=Delivery.State.PENDING),
        key="webhook",
        claims=False,  # A delivery's `due_at` orders its attempts. The webhook's lease keeps them apart.
    )
)
