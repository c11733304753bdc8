from typing import Any

from django.db.models import Q
from django.dispatch import receiver

from environments.catalog.models import Template
from environments.kinds.challenges.kind import KIND
from environments.kinds.challenges.models import Instance
from kimo.core.signals import state_changed
from projects import signals
from projects.models import Project


@receiver(signals.closing_time_moved)
def apply_closing_time(project: Project, actor: str, **_: Any) -> None:
    KIND.apply_policy_to(Q(project=project), actor)


@receiver(state_changed, sender=Template)
def enqueue_pending_instances(instance: Template, **_: Any) -> None:
    for waiting in Instance.objects.filter(state=Instance.State.PENDING, template=instance):
        waiting.enqueue_reconcile()
