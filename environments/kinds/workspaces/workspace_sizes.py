"""Where an environment's workspace is measured, and what happens when it is too large."""

from datetime import datetime

from django.db.models import Q, QuerySet

from environments.kinds.workspaces.models import LIVE, Environment, environments
from environments.runtime import storage
from environments.runtime.spec import USER_ID
from environments.workloads.kinds import StoredWorkspaces, WorkspaceFolders

# A workspace that is past its limit when its pod starts may grow this much, so that it can be cleaned up.
SLACK_BYTES = 16 * 2**20
# Counting stops at this many times the limit.
MAX_FACTOR = 64


def changed_since(moment: datetime) -> QuerySet[Environment]:
    """Return the environments that have a workspace, and that run, have no size, or were used since then."""
    is_recent = (
        Q(changed_at__gt=moment) | Q(files_wanted_until__gt=moment) | Q(last_update__changed_at__gt=moment)
    )
    with_files = environments().filter(LIVE, revision__gt=0).prefetch_related("started_template")
    return with_files.filter(is_recent | Q(state__in=Environment.pod_states) | Q(workspace_bytes=None))


def locate(environment: Environment) -> WorkspaceFolders:
    paths = [
        storage.workspace(environment.pk, environment.revision).path,
        storage.image_volumes(environment.pk),
    ]
    return WorkspaceFolders(paths, USER_ID, MAX_FACTOR * (environment.disk_limit_bytes or 2**40))


def enforce_limit(environment: Environment, size_bytes: int, actor: str) -> None:
    """Stop and fail a running environment whose workspace has grown past its tier's disk. Its files stay."""
    limit, at_start = environment.disk_limit_bytes, environment.workspace_bytes_at_start
    if at_start is None:  # It was running before Kimo measured workspaces.
        environment.update_if_current(workspace_bytes_at_start=size_bytes)
    elif (
        limit
        and environment.needs_pod
        and size_bytes > min(max(limit, at_start + SLACK_BYTES), MAX_FACTOR * limit)
    ):
        environment.stop_and_fail(
            f"It used more disk than its tier has, which is {limit // 2**20} MiB", actor
        )
        environment.enqueue_reconcile()


WORKSPACES = StoredWorkspaces(changed_since, locate, enforce_limit)
