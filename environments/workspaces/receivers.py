from typing import Any

from django.dispatch import receiver

from environments.runs.signals import used
from environments.workspaces import lifecycle, timers
from environments.workspaces.models import Environment
from projects import signals
from projects.models import Project

FIRST_NAME = "main"


@receiver(used, sender=Environment)
def feed_agent_timer(workplace: Environment, **_: Any) -> None:
    timers.feed_agent(workplace)


@receiver(signals.template_requested)
def create_first_environment(project: Project, template: str, actor: str, **_: Any) -> None:
    lifecycle.create(project, template, name=FIRST_NAME, actor=actor)
