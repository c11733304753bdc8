from typing import Any

from django.dispatch import receiver

from environments.catalog.models import Template
from environments.challenges import lifecycle
from environments.challenges.models import Instance
from kimo.core.signals import changed
from projects import signals
from projects.models import Project


@receiver([signals.project_halted, signals.closing_time_moved])
def review_instances(project: Project, actor: str, **_: Any) -> None:
    lifecycle.review_project(project, actor=actor)


@receiver(changed, sender=Template)
def hurry_pending_instances(instance: Template, **_: Any) -> None:
    for waiting in Instance.objects.filter(state=Instance.State.PENDING, template=instance):
        waiting.hurry()
