from typing import Any

from django.dispatch import receiver

from kimo.core import signals
from kimo.core.db.state_machine import StateMachine
from kimo.core.models import Change
from projects.webhooks import lifecycle


@receiver(signals.state_changed)
def make_event(instance: StateMachine, change: Change, **_: Any) -> None:
    if (summary := instance.event_data()) is not None:
        transition = {"state": change.target, "previous_state": change.source, "reason": change.reason}
        lifecycle.emit(
            f"{change.kind}.{change.target.lower()}", change.subject, summary | transition, at=change.at
        )
