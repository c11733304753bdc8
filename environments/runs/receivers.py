from typing import Any

from django.dispatch import receiver

from environments.runs import queue
from environments.runs.models import ExecTarget, Run
from kimo.core import signals
from kimo.core.db.state_machine import StateMachine
from kimo.core.models import Change


@receiver(signals.state_changed)
def sync_runs_with_target(instance: StateMachine, change: Change, **_: Any) -> None:
    """Enqueue a workload's queued runs when it comes up, and cancel its runs when it goes down.

    This is in the transaction of the workload's transition, so that no run outlives it even for a moment.
    """
    if not isinstance(instance, ExecTarget) or change.source is None:
        return
    if instance.state in instance.run_states:
        queue.enqueue_next(instance)
    elif instance.state not in instance.queue_states or change.source in instance.run_states:
        filters = {"state": Run.State.RUNNING} if instance.state in instance.queue_states else {}
        detail = f"Its {instance.kind} is {instance.state} ({instance.reason})"
        queue.cancel_unfinished(
            instance, reason="session_ended", detail=detail, actor=change.actor, **filters
        )
