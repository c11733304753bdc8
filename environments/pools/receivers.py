from typing import Any

from django.dispatch import receiver

from environments.catalog.models import Template
from environments.pools import lifecycle
from kimo.core import signals


@receiver(signals.state_changed, sender=Template)
def create_pool(instance: Template, **_: Any) -> None:
    if instance.state == Template.State.READY:
        lifecycle.create_pool(instance)
