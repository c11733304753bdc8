from typing import Any

from django.dispatch import receiver

from environments.catalog.models import Template
from environments.snapshots.models import Snapshot
from kimo.core.scheduling.controllers import enqueue_reconcile
from kimo.core.signals import state_changed


@receiver(state_changed, sender=Template)
def enqueue_build(instance: Template, **_: Any) -> None:
    if instance.due_at:
        enqueue_reconcile(Template.kind, instance.pk)


@receiver(state_changed, sender=Snapshot)
def resume_build_after_snapshot(instance: Snapshot, **_: Any) -> None:
    """Queue a reconcile of a template once its starting snapshot, which is in no project, has settled."""
    if instance.project_id is None and not instance.is_transitional:
        enqueue_reconcile(Template.kind, instance.template_id)
