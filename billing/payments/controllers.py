from billing.payments.models import Charge
from kimo.core.observability.heartbeats import COURIER
from kimo.core.scheduling.backoff import Backoff
from kimo.core.scheduling.controllers import Controller, lazy, register

register(
    Controller(
        name="charge",
        reconcile=lazy("billing.payments.collector.reconcile"),
        process=COURIER,
        rows=Charge.objects.all(),
        backoff=Backoff.exponential(10, 3600),
    )
)
