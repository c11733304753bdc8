from typing import Any

from django.dispatch import receiver

from kimo.core import signals
from kimo.core.db.state_machine import StateMachine
from kimo.core.models import Change
from projects.webhooks import lifecycle


@receiver(signals.state_changed)
def emit_transition_event(instance: StateMachine, change: Change, **_: Any) -> None:
    """Emit an event for a change of state, unless the object's `event_data` is None."""
    if (summary := instance.event_data()) is not None:
        transition = {"state": change.target, "previous_state": change.source, "reason": change.reason}
        event_type = f"{change.kind}.{change.target.lower()}"
        lifecycle.emit_event(event_type, change.subject, summary | transition, at=change.at)
