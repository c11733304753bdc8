"""Retention, restore and set-up for instances."""

import json
from collections.abc import Iterator
from contextlib import suppress
from datetime import datetime

from django.conf import settings
from django.db.models import Exists, OuterRef, Q

from environments.catalog import lifecycle as catalog
from environments.catalog.serializers import TemplateInput
from environments.kinds.challenges import lifecycle
from environments.kinds.challenges.models import LIVE, LIVE_STATES, Instance, OldFlag, Seat, instances
from environments.runs.ops import purge_runs, runs_rule, without_runs
from kimo.core.errors import InvalidTransition
from kimo.core.models import Counter
from kimo.ops.restore import Restore, check_secret_key
from kimo.ops.retention import Rule, delete_all, in_states, older_than
from projects.models import Organization, Project


def _old_instances(cutoff: datetime) -> Q:
    """Return the filter for old, ended instances, except each seat's newest, which its name stands for."""
    newer = Instance.objects.filter(seat=OuterRef("seat"), created_at__gt=OuterRef("created_at"))
    return in_states(*set(Instance.State.values) - set(LIVE_STATES), due_at=None)(cutoff) & Q(Exists(newer))


def _keep_flags(ids: list[str]) -> None:
    """Copy these instances' flag digests to OldFlag, so that the flags can be checked after deletion."""
    flags = Instance.objects.filter(pk__in=ids).values("flag_digest", "seat_id")
    OldFlag.objects.bulk_create((OldFlag(**flag) for flag in flags), ignore_conflicts=True)


RETENTION_RULES = [
    runs_rule(older_than("ended_at", target_kind=Instance.kind)),
    Rule(Instance, without_runs(_old_instances), before_delete=_keep_flags),
]


def after_restore(restore: Restore) -> Iterator[str]:
    return check_secret_key(Instance, "sealed_flag")


def set_up(demo_organization: Organization | None) -> None:
    """Register the example challenges in a new installation."""
    if not demo_organization:
        return
    for challenge in sorted((settings.ASSETS / "examples/challenges").iterdir()):
        data = json.loads((challenge / "template.json").read_text())
        serializer = TemplateInput(data={**data, "files": {"app.py": (challenge / "app.py").read_text()}})
        serializer.is_valid(raise_exception=True)
        catalog.register(demo_organization, actor="setup", **serializer.validated_data)


def purge_project(project: Project, actor: str) -> bool:
    """End the project's instances, and once their pods are gone, delete them and all that is theirs."""
    for instance in instances().filter(LIVE, project=project):
        with suppress(InvalidTransition):
            lifecycle.delete(instance, actor=actor)
    if Instance.objects.filter(LIVE | Q(due_at__isnull=False), project=project).exists():
        return False
    Counter.objects.filter(name__startswith=f"instances/{project.pk}/").delete()  # These name its teams.
    return (
        purge_runs(project, Instance.kind)
        and delete_all(Instance, project=project)
        and delete_all(OldFlag, seat__project=project)
        and delete_all(Seat, project=project)
    )
