from typing import Any

from django.dispatch import receiver

from environments.kinds.workspaces import lifecycle, saving, timers
from environments.kinds.workspaces.models import Environment
from environments.runs.signals import used
from environments.snapshots.models import BEING_SAVED, Snapshot
from kimo.core.models import Change
from kimo.core.scheduling.controllers import enqueue_reconcile
from kimo.core.signals import state_changed
from projects import signals
from projects.models import Project

FIRST_NAME = "main"


@receiver(used, sender=Environment)
def feed_agent_timer(target: Environment, **_: Any) -> None:
    timers.feed_agent(target)


@receiver(state_changed, sender=Snapshot)
def follow_snapshot(instance: Snapshot, change: Change, **_: Any) -> None:
    """Queue the environments that may be waiting for the snapshot. They are due in any case."""
    if not instance.environment_id or change.source not in BEING_SAVED:
        return
    for environment_id in filter(None, [instance.environment_id, instance.target_id]):
        enqueue_reconcile(Environment.kind, environment_id)
    if (instance.kept_for, change.target) == (Snapshot.KeptFor.SCHEDULE, Snapshot.State.READY):
        saving.drop_old_scheduled(instance.environment_id, change.actor)


@receiver(signals.template_requested)
def create_first_environment(project: Project, template: str, actor: str, **_: Any) -> None:
    lifecycle.create(project, template, name=FIRST_NAME, actor=actor)
