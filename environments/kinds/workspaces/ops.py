"""Retention, restore and set-up for environments."""

from collections.abc import Iterator
from contextlib import suppress
from datetime import datetime, timedelta
from typing import Any

from django.conf import settings
from django.db.models import Exists, OuterRef, Q

from environments.catalog import lifecycle as catalog
from environments.kinds.workspaces import lifecycle
from environments.kinds.workspaces.models import LIVE, Environment, LaunchLink, Manifest, Update, environments
from environments.kinds.workspaces.restore import adopt_revisions
from environments.runs.ops import purge_runs, runs_rule, without_runs
from environments.snapshots.models import ENDED_STATES, Snapshot
from environments.workloads.survey import list_folders
from kimo.core.errors import InvalidTransition
from kimo.ops.restore import Restore, check_secret_key
from kimo.ops.retention import Rule, delete_all, in_states, older_than, trace_rule
from projects.models import Organization, Project

DEMO = "demo"
DEMO_TTL_S = 60

_old_environments = in_states("deleted", revision=0, due_at=None)


def _unlink_updates(cutoff: datetime) -> None:
    """Clear old environments' references to their latest updates, since the two protect each other."""
    old = Environment.objects.filter(_old_environments(cutoff))
    old.exclude(last_update=None, publication=None).update(publication=None, last_update=None)


def _old_manifests(cutoff: datetime) -> Q:
    """Return the filter for old manifests that no live environment or kept snapshot refers to."""
    in_use = Environment.objects.filter(LIVE, manifest_id=OuterRef("pk"))
    saved = Snapshot.objects.exclude(state__in=ENDED_STATES).filter(manifest_id=OuterRef("pk"))
    return Q(~Exists(in_use), ~Exists(saved), created_at__lt=cutoff)


RETENTION_RULES = [
    runs_rule(older_than("ended_at", target_kind=Environment.kind)),
    Rule(Update, in_states("done", "failed"), prepare=_unlink_updates),
    Rule(Environment, without_runs(_old_environments)),
    Rule(Manifest, _old_manifests, timedelta(days=1)),
    trace_rule(Environment),
]


def after_restore(restore: Restore) -> Iterator[str]:
    """Check the secret key, match the rows to the workspaces on the volume, and yield any warnings."""
    yield from check_secret_key(Environment, "sealed_secret_env")
    yield from adopt_revisions(restore.once(list_folders).environments, actor=restore.actor)


def set_up(demo_organization: Organization | None) -> dict[str, str]:
    """Create the demo environment if given an organization for it, and return its URL while it exists."""
    if demo_organization:
        files = {"app.py": (settings.ASSETS / "examples/notes/app.py").read_text()}
        definition: Any = {"command": ["python3", "app.py"], "ports": [{"name": "web", "port": 8000}]}
        catalog.register(demo_organization, DEMO, actor="setup", files=files, **definition)
        ttls: Any = {"agent_ttl_s": DEMO_TTL_S, "app_ttl_s": DEMO_TTL_S}
        project = demo_organization.projects.get()
        lifecycle.create(project, DEMO, name=DEMO, public=True, actor="setup", **ttls)
    first = Organization.objects.earliest("created_at")
    demo = Environment.objects.filter(LIVE, organization=first, name=DEMO).first()
    return {"Demo": demo.url} if demo and demo.url else {}


def purge_project(project: Project, actor: str) -> bool:
    """Delete the project's environments, and once their workspaces are gone, their rows and launch links."""
    rows = environments().filter(project=project)
    for environment in rows.filter(LIVE):
        with suppress(InvalidTransition):
            lifecycle.delete(environment, actor=actor)
    if rows.exclude(state=Environment.State.DELETED, revision=0, due_at=None).exists():
        return False
    rows.update(publication=None, last_update=None)
    return (
        purge_runs(project, Environment.kind)
        and delete_all(Update, target__project=project)
        and delete_all(Environment, project=project)
        and delete_all(LaunchLink, project=project)
    )
