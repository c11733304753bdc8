"""Retention and restore for sessions."""

from contextlib import suppress
from datetime import datetime

from django.db.models import Exists, OuterRef, Q

from environments.kinds.sandboxes import lifecycle
from environments.kinds.sandboxes.models import LIVE, Session, sessions
from environments.kinds.sandboxes.restore import after_restore as after_restore
from environments.runs.ops import purge_runs, runs_rule, without_runs
from environments.snapshots.models import Snapshot
from kimo.core.errors import InvalidTransition
from kimo.ops.retention import Rule, delete_all
from projects.models import Project


def _old_sessions(cutoff: datetime) -> Q:
    """Match the sessions that ended before `cutoff`, except those with a final snapshot to restart from."""
    kept = Snapshot.objects.filter(pk=OuterRef("final_snapshot_id"), state=Snapshot.State.READY)
    return Q(~Exists(kept), created_at__lt=cutoff, ended_at__lt=cutoff, due_at=None)


def _runs_of_old_sessions(cutoff: datetime) -> Q:
    return Q(Exists(Session.objects.filter(_old_sessions(cutoff), pk=OuterRef("target_id"))))


RETENTION_RULES = [runs_rule(_runs_of_old_sessions), Rule(Session, without_runs(_old_sessions))]


def purge_project(project: Project, actor: str) -> bool:
    """End the project's sessions, keeping no files, and once their workspaces are gone, delete their rows."""
    unfinished = sessions().filter(LIVE | Q(due_at__isnull=False), project=project)
    for session in unfinished:
        with suppress(InvalidTransition):
            lifecycle.delete(session, actor=actor, final_snapshot=False)
    return (
        not unfinished.exists() and purge_runs(project, Session.kind) and delete_all(Session, project=project)
    )
