from typing import Any

from django.dispatch import receiver

from environments.kinds.workspaces import lifecycle, snapshotting, timers
from environments.kinds.workspaces.models import Environment
from environments.runs.signals import target_used
from environments.snapshots.models import BEING_SAVED, Snapshot
from kimo.core.models import Change
from kimo.core.scheduling.controllers import enqueue_reconcile
from kimo.core.signals import state_changed
from projects import signals
from projects.models import Project

FIRST_ENVIRONMENT_NAME = "main"


@receiver(target_used, sender=Environment)
def extend_agent_timer(target: Environment, **_: Any) -> None:
    timers.extend_agent(target)


@receiver(state_changed, sender=Snapshot)
def on_snapshot_transition(instance: Snapshot, change: Change, **_: Any) -> None:
    """Queue the environments that may wait for a snapshot in progress, and prune old scheduled snapshots."""
    if not instance.environment_id or change.source not in BEING_SAVED:
        return
    for environment_id in filter(None, [instance.environment_id, instance.target_id]):
        enqueue_reconcile(Environment.kind, environment_id)
    if (instance.kept_for, change.target) == (Snapshot.KeptFor.SCHEDULE, Snapshot.State.READY):
        snapshotting.prune_scheduled(instance.environment_id, change.actor)


@receiver(signals.template_requested)
def create_first_environment(project: Project, template: str, actor: str, **_: Any) -> None:
    lifecycle.create(project, template, name=FIRST_ENVIRONMENT_NAME, actor=actor)
