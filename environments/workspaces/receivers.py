from typing import Any

from django.dispatch import receiver

from environments.workspaces import lifecycle
from projects import signals
from projects.models import Project

FIRST_NAME = "main"


@receiver(signals.project_disabled)
def suspend_environments(project: Project, actor: str, **_: Any) -> None:
    lifecycle.suspend_project(project, actor=actor)


@receiver(signals.template_requested)
def create_first_environment(project: Project, template: str, actor: str, **_: Any) -> None:
    lifecycle.create(project, template, name=FIRST_NAME, actor=actor)
