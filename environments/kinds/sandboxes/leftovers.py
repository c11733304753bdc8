"""What becomes of a session's workspace once its pod is gone: it is saved, kept for a while, or removed."""

import logging
from collections.abc import Sequence
from datetime import datetime, timedelta
from typing import Any

from django.db import transaction
from django.db.models import Q
from django.utils import timezone

from environments.controller import helper_pods, pod_actions
from environments.kinds.sandboxes.endings import begin_final_snapshot
from environments.kinds.sandboxes.models import Session
from environments.kinds.sandboxes.pods import file_server_spec, removal_spec
from environments.runs import guests
from environments.runtime.pod import Pod
from environments.runtime.workloads import Declined
from environments.snapshots import lifecycle as snapshots
from environments.snapshots.models import BEING_SAVED, RECOVERY_PERIOD, Snapshot
from kimo.core.db.ids import new_id
from kimo.core.errors import InvalidTransition
from kimo.core.scheduling import deadlines
from kimo.core.scheduling.backoff import Backoff

# So many of an organization's captures have a helper pod at once. The others wait in their order.
MOST_HELPERS = 8
BACKOFF = Backoff.exponential(300, RECOVERY_PERIOD.total_seconds())
Workspace = Session.Workspace

log = logging.getLogger(__name__)


def tend(session: Session, final: Snapshot | None, helpers: Sequence[Pod], actor: str) -> timedelta | None:
    """Take the next step with the workspace. Returns when to look again, or None if nothing is left."""
    if session.workspace == Workspace.STORED and final and not session.discards_files:
        if final.state in BEING_SAVED:
            _serve_capture(session, final, helpers, actor)
            return deadlines.REQUEUE_AFTER
        if final.state == Snapshot.State.ERROR and (wait := _keep(session, final, helpers, actor)):
            return wait
    if session.workspace == Workspace.STORED:
        secrets = (
            {} if final and final.is_usable and not session.discards_files else {"sealed_secret_env": ""}
        )
        gone = {"workspace": Workspace.REMOVING, "workspace_kept_until": None, "files_contact": None}
        if not session.update_if_current(_as_read(session), **gone, **secrets):
            return deadlines.REQUEUE_AFTER
    if session.workspace == Workspace.REMOVING and not _remove(session, helpers):
        return deadlines.REQUEUE_AFTER
    helper_pods.run_only(None, helpers)
    if helpers:
        return deadlines.REQUEUE_AFTER
    pod_actions.release_helpers(session.pk)
    return None


@transaction.atomic
def retry(session: Session, *, reason: str, actor: str, **settings: Any) -> Snapshot:
    """Take the final snapshot again, from the workspace that was kept when the last one failed."""
    is_retried = session.may_use_file_server and session.update_if_current(
        _as_read(session), final_snapshot_id=new_id(Snapshot.id_prefix), due_at=deadlines.due_soon()
    )
    if not is_retried:
        raise InvalidTransition(
            f"This session is {session.state}, and has no workspace to take a snapshot of."
        )
    session.enqueue_reconcile()
    return begin_final_snapshot(session, reason, actor, **settings)


def next_in_line(organization_id: str) -> list[str]:
    """Return the ids of the sessions whose final snapshots may have a helper pod now."""
    waiting = Snapshot.objects.filter(
        organization=organization_id, state=Snapshot.State.CREATING, origin=Snapshot.Origin.STORE
    )
    return list(waiting.order_by("created_at").values_list("source_id", flat=True)[:MOST_HELPERS])


def _serve_capture(session: Session, final: Snapshot, helpers: Sequence[Pod], actor: str) -> None:
    is_its_turn = final.state == Snapshot.State.CREATING and session.pk in next_in_line(final.organization_id)
    try:
        helper = helper_pods.run_only(file_server_spec(session) if is_its_turn else None, helpers)
    except Declined as refusal:
        snapshots.note_trouble(final, refusal.message)
    else:
        snapshots.follow_helper(final, helper, actor)


def _keep(session: Session, final: Snapshot, helpers: Sequence[Pod], actor: str) -> timedelta | None:
    """Keep the workspace after a failed capture. Returns when to look again, or None once its time is up."""
    now = timezone.now()
    if not (until := session.workspace_kept_until):
        session.update_if_current(_as_read(session), workspace_kept_until=(until := now + RECOVERY_PERIOD))
    retry_at = _next_retry(final, until)
    if session.is_file_server_wanted:
        guests.run_file_server(session, file_server_spec(session), helpers)
        return deadlines.REQUEUE_AFTER
    guests.run_file_server(session, None, helpers)
    if helpers:
        return deadlines.REQUEUE_AFTER
    if retry_at and retry_at <= now:
        asked = ("kept_for", "name", "expires_at") if final.kept_for == Snapshot.KeptFor.OWNER else ()
        settings = {name: getattr(final, name) for name in asked}
        retry(session, reason="Its last attempt failed", actor=actor, **settings)
        return deadlines.REQUEUE_AFTER
    return (retry_at or until) - now if now < until else None


def _next_retry(failed: Snapshot, kept_until: datetime) -> datetime | None:
    """Return when to try again. The waits double, and the last one ends with the recovery period."""
    wait = BACKOFF.delay_after(failed.changed_at - (kept_until - RECOVERY_PERIOD))
    return min(failed.changed_at + wait, kept_until) if failed.created_at < kept_until else None


def _remove(session: Session, helpers: Sequence[Pod]) -> bool:
    """Run the helper that removes the workspace, once no other uses it. Returns whether it is gone."""
    job = removal_spec(session.template, session.owner, session.workspace_id)
    helper = helper_pods.run_only(job if all(pod.ref == job.ref for pod in helpers) else None, helpers)
    if helper.failed:
        log.warning("Cannot remove the files of %s: %s", session.pk, helper.message)
    return helper.succeeded and session.update_if_current(_as_read(session), workspace=Workspace.REMOVED)


def _as_read(session: Session) -> Q:
    return Q(workspace=session.workspace, final_snapshot_id=session.final_snapshot_id)
