from typing import Any

from django.dispatch import receiver

from environments.runs.signals import used
from environments.sandboxes import clock, lifecycle, saving
from environments.sandboxes.models import LIVE, STARTING_STATES, Session, sessions
from environments.snapshots.models import Snapshot
from kimo.core.models import Change
from kimo.core.signals import changed
from projects import signals
from projects.models import Project


@receiver(signals.project_halted)
def end_sessions(project: Project, actor: str, **_: Any) -> None:
    lifecycle.review(sessions().filter(LIVE, project=project), actor=actor)


@receiver(signals.quota_changed)
def withdraw_excess(organization_id: str, actor: str, **_: Any) -> None:
    lifecycle.review(sessions().filter(organization=organization_id, state__in=STARTING_STATES), actor=actor)


@receiver(changed, sender=Snapshot)
def follow_snapshot(instance: Snapshot, change: Change, **_: Any) -> None:
    if change.source in (Snapshot.State.CREATING, Snapshot.State.UPLOADING):
        saving.follow(instance, change.actor)


@receiver(used, sender=Session)
def put_off_idling(workplace: Session, **_: Any) -> None:
    clock.record_activity([(workplace.pk, workplace.idle_timeout_s)])
