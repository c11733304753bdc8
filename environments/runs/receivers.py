from typing import Any

from django.dispatch import receiver

from environments.runs import queue
from environments.runs.models import ExecTarget, Run
from kimo.core import signals
from kimo.core.db.state_machine import StateMachine
from kimo.core.models import Change


@receiver(signals.state_changed)
def follow_workplace(instance: StateMachine, change: Change, **_: Any) -> None:
    """In the transaction of its arrow, so that no run outlives it even for a moment."""
    if not isinstance(instance, ExecTarget) or change.source is None:
        return
    if instance.state in instance.run_states:
        queue.promote(instance)
    elif instance.state not in instance.queue_states or change.source in instance.run_states:
        only = {"state": Run.State.RUNNING} if instance.state in instance.queue_states else {}
        detail = f"Its {instance.kind} is {instance.state} ({instance.reason})"
        queue.cancel_all(instance, reason="session_ended", detail=detail, actor=change.actor, **only)
