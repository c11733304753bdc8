from kimo.core import mail
from kimo.core.models import Email
from kimo.core.observability.heartbeats import COURIER
from kimo.core.scheduling import scheduler
from kimo.core.scheduling.backoff import Backoff
from kimo.core.scheduling.concurrency import ConcurrencyLimit
from kimo.core.scheduling.controllers import Controller, register

register(Controller(name="tick", reconcile=scheduler.tick, every_s=1))
register(
    Controller(
        name="email",
        reconcile=mail.send,
        process=COURIER,
        rows=Email.objects.all(),
        backoff=Backoff((300,)),
        limit=ConcurrencyLimit(2, each=1),
    )
)
