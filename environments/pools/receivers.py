from typing import Any

from django.dispatch import receiver

from environments.catalog.models import Template
from environments.pools import lifecycle
from kimo.core import signals


@receiver(signals.changed, sender=Template)
def open_pool(instance: Template, **_: Any) -> None:
    if instance.state == Template.State.READY:
        lifecycle.open_pool(instance)


@receiver(signals.ticked)
def refill_pools(**_: Any) -> None:
    lifecycle.refill_all()
