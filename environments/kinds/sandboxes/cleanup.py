"""Saves, keeps for a while or removes a session's workspace, once its pod is gone."""

import logging
from collections.abc import Sequence
from datetime import datetime, timedelta
from typing import Any

from django.db import transaction
from django.db.models import Q
from django.utils import timezone

from environments.controller import helper_pods, pod_actions
from environments.kinds.sandboxes.endings import begin_final_snapshot
from environments.kinds.sandboxes.models import STARTED, Session
from environments.kinds.sandboxes.pods import file_server_spec, removal_spec
from environments.runs import guest_requests
from environments.runtime import current
from environments.runtime.pod import Pod
from environments.runtime.workloads import NeedsOperator
from environments.snapshots import lifecycle as snapshots
from environments.snapshots.models import BEING_SAVED, RECOVERY_PERIOD, Snapshot
from kimo.core.db.ids import new_id
from kimo.core.errors import InvalidTransition
from kimo.core.scheduling.backoff import Backoff
from kimo.core.scheduling.deadlines import REQUEUE_AFTER

# How many of an organization's captures have a helper pod at once. The others wait, oldest first.
MAX_CAPTURES = 8
BACKOFF = Backoff.exponential(300, RECOVERY_PERIOD.total_seconds())
Workspace = Session.Workspace

log = logging.getLogger(__name__)


def advance(session: Session, final: Snapshot | None, helpers: Sequence[Pod], actor: str) -> timedelta | None:
    """Take the next step in saving, keeping or removing the workspace of a session whose pod is gone.

    `final` is its final snapshot. Returns how soon to call again, or None once nothing is left to do.
    """
    if session.workspace == Workspace.STORED and final and not session.discards_files:
        if final.state in BEING_SAVED:
            _run_capture_helper(session, final, helpers, actor)
            return REQUEUE_AFTER
        if final.state == Snapshot.State.ERROR and (wait := _keep_and_retry(session, final, helpers, actor)):
            return wait
    if session.workspace == Workspace.STORED:
        columns = {"workspace": Workspace.REMOVING, "workspace_kept_until": None, "files_contact": None}
        is_saved = final and final.is_usable and not session.discards_files
        secrets = {} if is_saved else {"sealed_secret_env": ""}
        if not session.update_if_current(_unchanged(session), **columns, **secrets):
            return REQUEUE_AFTER
    if session.workspace == Workspace.REMOVING and not _remove_workspace(session, helpers):
        return REQUEUE_AFTER
    helper_pods.run_only(None, helpers)
    if helpers:
        return REQUEUE_AFTER
    pod_actions.release_helpers(session.pk)
    return None


@transaction.atomic
def retry_final_snapshot(session: Session, *, reason: str, actor: str, **settings: Any) -> Snapshot:
    """Begin a new final snapshot from the workspace kept after a failed one, or raise InvalidTransition."""
    columns = {"final_snapshot_id": new_id(Snapshot.id_prefix)}
    if not (session.may_use_file_server and session.update_and_mark_due(_unchanged(session), **columns)):
        message = f"This session is {session.state}, and has no workspace to take a snapshot of."
        raise InvalidTransition(message)
    session.enqueue_reconcile()
    return begin_final_snapshot(session, reason, actor, **settings)


def delete_late_claims(key: str, actor: str) -> None:
    """Delete the claims that a late start has made again after their sessions' workspaces were removed.

    A claim with no row is left alone: after a restore from a backup it may be someone's only copy.
    """
    claimed = Session.objects.filter(pk__in=current.volumes().list_workspaces())
    for session in claimed.filter(~STARTED, workspace=Workspace.REMOVED):
        current.volumes().delete_workspace(session.pk)


def list_capturable(organization_id: str) -> list[str]:
    """Return the ids of the sources of the organization's snapshots that may have a helper pod now."""
    waiting = Snapshot.objects.filter(state=Snapshot.State.CREATING, origin=Snapshot.Origin.STORE)
    oldest_first = waiting.filter(organization=organization_id).order_by("created_at")
    return list(oldest_first.values_list("source_id", flat=True)[:MAX_CAPTURES])


def _run_capture_helper(session: Session, final: Snapshot, helpers: Sequence[Pod], actor: str) -> None:
    """Run the helper pod that the final snapshot is read from while it has a slot, and otherwise none."""
    has_slot = final.state == Snapshot.State.CREATING and session.pk in list_capturable(final.organization_id)
    try:
        helper = helper_pods.run_only(file_server_spec(session) if has_slot else None, helpers)
    except NeedsOperator as error:
        snapshots.record_helper_problem(final, error.message)
    else:
        snapshots.apply_helper_result(final, helper, actor)


def _keep_and_retry(
    session: Session, final: Snapshot, helpers: Sequence[Pod], actor: str
) -> timedelta | None:
    """Keep the workspace after a failed final snapshot: serve its files on request, and retry the snapshot.

    Returns how soon to call again, or None once the recovery period is over.
    """
    now = timezone.now()
    if not (until := session.workspace_kept_until):
        until = now + RECOVERY_PERIOD
        session.update_if_current(_unchanged(session), workspace_kept_until=until)
    retry_at = _next_retry_at(final, until)
    spec = file_server_spec(session) if session.is_file_server_requested else None
    guest_requests.run_file_server(session, spec, helpers)
    if spec or helpers:
        return REQUEUE_AFTER
    if retry_at and retry_at <= now:
        copied = ("kept_for", "name", "expires_at") if final.kept_for == Snapshot.KeptFor.OWNER else ()
        settings = {name: getattr(final, name) for name in copied}
        retry_final_snapshot(session, reason="Its last attempt failed", actor=actor, **settings)
        return REQUEUE_AFTER
    return (retry_at or until) - now if now < until else None


def _next_retry_at(failed: Snapshot, kept_until: datetime) -> datetime | None:
    """Return when to retry a snapshot, or None if never. Waits double, and the last ends at `kept_until`."""
    wait = BACKOFF.delay_after(failed.changed_at - (kept_until - RECOVERY_PERIOD))
    return min(failed.changed_at + wait, kept_until) if failed.created_at < kept_until else None


def _remove_workspace(session: Session, helpers: Sequence[Pod]) -> bool:
    """Delete the other helper pods, then run the one that removes the workspace. Returns if that is done."""
    job = removal_spec(session.template, session.owner, session.workspace_id)
    helper = helper_pods.run_only(job if all(pod.ref == job.ref for pod in helpers) else None, helpers)
    if helper.failed:
        log.warning("Cannot remove the files of %s: %s", session.pk, helper.message)
    return helper.succeeded and session.update_if_current(_unchanged(session), workspace=Workspace.REMOVED)


def _unchanged(session: Session) -> Q:
    """Return the condition that the session's workspace and final snapshot are still as they were read."""
    return Q(workspace=session.workspace, final_snapshot_id=session.final_snapshot_id)
