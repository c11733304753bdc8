from typing import Any

from django.contrib.auth.models import User
from django.dispatch import receiver

from kimo.core import signals
from kimo.core.db.state_machine import StateMachine
from kimo.core.models import Change
from projects import signals as tenant_signals
from projects.access import get_workload_id
from projects.webhooks import lifecycle


@receiver(signals.state_changed)
def emit_transition_event(instance: StateMachine, change: Change, **_: Any) -> None:
    """Emit an event for a change of state, unless the object's `event_data` is None."""
    if (summary := instance.event_data()) is not None:
        transition = {"state": change.target, "previous_state": change.source, "reason": change.reason}
        event_type = f"{change.kind}.{change.target.lower()}"
        lifecycle.emit_event(
            event_type,
            change.subject,
            summary | transition,
            created_at=change.at,
            workload_id=get_workload_id(instance),
        )


@receiver(tenant_signals.audited)
def emit_audit_event(event_type: str, subject: str, data: dict[str, Any], workload_id: str, **_: Any) -> None:
    lifecycle.emit_event(event_type, subject, data, workload_id=workload_id, is_audit=True)


@receiver(tenant_signals.access_changed)
def disable_orphaned_webhooks(user: User, actor: str, **_: Any) -> None:
    lifecycle.disable_orphaned_webhooks(user, actor=actor)
