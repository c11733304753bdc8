from typing import Any

from django.dispatch import receiver

from environments.builds import tasks
from environments.catalog.models import Template
from environments.snapshots.models import Snapshot
from kimo.core.scheduling.tasks import enqueue
from kimo.core.signals import changed


@receiver(changed, sender=Template)
def hurry_build(instance: Template, **_: Any) -> None:
    if instance.due_at:
        enqueue(tasks.advance, instance.pk)


@receiver(changed, sender=Snapshot)
def follow_starting_snapshot(instance: Snapshot, **_: Any) -> None:
    if instance.project_id is None and not instance.passing:
        enqueue(tasks.advance, instance.template_id)
