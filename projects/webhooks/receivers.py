from typing import Any

from django.dispatch import receiver

from kimo.core import signals
from kimo.core.db.state_machine import StateMachine
from kimo.core.models import Change
from kimo.core.scheduling import agenda
from projects.webhooks import lifecycle, tasks
from projects.webhooks.models import Delivery

agenda.ticks.add(Delivery.objects.filter(state=Delivery.State.PENDING))


@receiver(signals.changed)
def make_event(instance: StateMachine, change: Change, **_: Any) -> None:
    if (summary := instance.summary()) is not None:
        arrow = {"state": change.target, "previous_state": change.source, "reason": change.reason}
        lifecycle.emit(
            f"{change.kind}.{change.target.lower()}", change.subject, summary | arrow, at=change.at
        )


@receiver(signals.ticked)
def queue_due_deliveries(**_: Any) -> None:
    tasks.queue_due()
