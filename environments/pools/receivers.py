from typing import Any

from django.dispatch import receiver

from environments.catalog.models import Template
from environments.pools import lifecycle
from environments.pools.models import Spare
from kimo.core import signals
from kimo.core.scheduling import agenda

agenda.ticks.add(Spare.objects.all())
agenda.ticks.add(lifecycle.uneven_pools())


@receiver(signals.changed, sender=Template)
def open_pool(instance: Template, **_: Any) -> None:
    if instance.state == Template.State.READY:
        lifecycle.open_pool(instance)


@receiver(signals.ticked)
def refill_pools(**_: Any) -> None:
    lifecycle.refill_all()
