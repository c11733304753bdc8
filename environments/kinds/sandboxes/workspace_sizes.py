"""Where a session's workspace is measured, and what happens when it is too large."""

import sys
from datetime import datetime

from django.db.models import Q, QuerySet

from environments.kinds.sandboxes.endings import end
from environments.kinds.sandboxes.models import STARTED, Cause, Reason, Session, sessions
from environments.kinds.sandboxes.pods import helper_user
from environments.runtime import storage
from environments.workloads.kinds import StoredWorkspaces, WorkspaceFolders


def changed_since(moment: datetime) -> QuerySet[Session]:
    """Return the sessions whose workspace is stored, and that run or were in use since then."""
    is_recent = (
        STARTED | Q(changed_at__gt=moment, started_at__isnull=False) | Q(files_wanted_until__gt=moment)
    )
    return sessions().filter(is_recent, workspace=Session.Workspace.STORED)


def locate(session: Session) -> WorkspaceFolders:
    path = storage.session_workspace(session.workspace_id).path
    return WorkspaceFolders([path], helper_user(session.template), session.disk_limit_bytes or sys.maxsize)


def enforce_limit(session: Session, size_bytes: int, actor: str) -> None:
    """End the session if it runs, and its workspace takes more disk than its tier has."""
    if (limit := session.disk_limit_bytes) and size_bytes > limit:
        detail = f"It used more disk than its tier has, which is {limit // 2**20} MiB"
        for running in sessions().filter(STARTED, pk=session.pk):
            end(running, Cause(Reason.POLICY_VIOLATION, detail), actor=actor)


WORKSPACES = StoredWorkspaces(changed_since, locate, enforce_limit)
