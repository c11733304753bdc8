from datetime import datetime
from typing import Any

from django.contrib.auth.models import User
from django.contrib.auth.signals import user_logged_out
from django.db.models import Q
from django.dispatch import receiver

from environments.workloads import kinds, logins, start_times
from environments.workloads.models import Workload
from kimo.core.models import Change
from kimo.core.signals import state_changed
from projects.models import Project
from projects.signals import project_halted


@receiver(state_changed)
def record_start_time(instance: object, change: Change, since: datetime, **_: Any) -> None:
    if isinstance(instance, Workload):
        start_times.record(instance, change, since)


@receiver(project_halted)
def stop_workloads_of_project(project: Project, actor: str, **_: Any) -> None:
    for kind in kinds.registry.values():
        kind.apply_policy_to(Q(project=project), actor)


@receiver(user_logged_out)
def end_logins(user: User | None, **_: Any) -> None:
    if user:
        logins.end_key_logins(user)
