from typing import Any

from django.dispatch import receiver

from environments.catalog.models import Template
from environments.pools import lifecycle
from kimo.core import signals
from projects.signals import quota_changed


@receiver(signals.state_changed, sender=Template)
def create_pool(instance: Template, **_: Any) -> None:
    if instance.state == Template.State.READY:
        lifecycle.create_pool(instance)


@receiver(quota_changed)
def drop_excess_spares(organization_id: str, **_: Any) -> None:
    lifecycle.drop_excess_spares(organization_id)
