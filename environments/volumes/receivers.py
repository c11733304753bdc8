from typing import Any

from django.dispatch import receiver

from environments.volumes.models import ENDED_STATES, Volume
from kimo.core.db import counters
from kimo.core.models import Change
from kimo.core.signals import state_changed


@receiver(state_changed, sender=Volume)
def release_slot(instance: Volume, change: Change, **_: Any) -> None:
    """Stop counting a volume against its organization's limit when it first ends."""
    if change.target in ENDED_STATES and change.source not in ENDED_STATES:
        counters.decrement(instance.counter)
