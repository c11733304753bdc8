"""Ends a session from whatever state it is in, and begins its final snapshot."""

from collections.abc import Callable
from typing import Any

from django.db import transaction
from django.db.models import Q

from environments.kinds.sandboxes.models import STARTING_STATES, Cause, Reason, Session
from environments.runs import lifecycle as runs
from environments.snapshots import lifecycle as snapshots
from environments.snapshots.models import Snapshot
from kimo.core.db.ids import new_id
from kimo.core.db.state_machine import Columns, Condition

State, KeptFor = Session.State, Snapshot.KeptFor


@transaction.atomic
def end(session: Session, cause: Cause, *where: Condition, actor: str) -> bool:
    """Stop or fail the session, as its state and the cause require. Returns False if another writer won.

    During a capture, any cause but a failure only waits in `pending_end` for the capture to finish. The first
    cause stays there, unless a later one is a policy violation.
    """
    if session.state in STARTING_STATES or (cause.is_failure and session.state != State.PAUSED):
        won = apply_end_transition(session, Session.fail, cause, *where, actor=actor)
    elif session.is_being_captured and not cause.is_failure:
        if cause.reason == Reason.POLICY_VIOLATION:
            return session.update_if_current(*where, pending_end=cause)
        if session.pending_end:
            return True
        return session.update_if_current(*where, Q(pending_end__isnull=True), pending_end=cause)
    else:
        won = apply_end_transition(session, Session.stop, cause, *where, actor=actor)
        if won and cause.is_failure:  # A paused session can fail only by way of `stopping`.
            session.transition_to(Session.fail, reason=str(cause), actor=actor, cause=cause)
    if won:
        session.enqueue_reconcile()
    return won


@transaction.atomic
def apply_end_transition(
    session: Session, transition: Callable[..., Columns], cause: Cause, *where: Condition, actor: str
) -> bool:
    """Stop, expire or fail the session, and begin its final snapshot if its files are to be kept.

    Returns False if another writer came first.
    """
    is_kept = session.state != State.STOPPING and _should_keep_files(session, cause)
    # If nothing has run, or its workspace is lost, it has only the files that it was to begin with.
    is_used = session.started_at or session.has_run_command or session.taken_workspace_id
    is_unchanged = not is_used or session.workspace == Session.Workspace.REMOVED
    final_id = new_id(Snapshot.id_prefix) if is_kept and not is_unchanged else ""
    inherited_id = session.snapshot_id if is_kept and is_unchanged and session.restart_of else ""
    deciding_columns = ("keeps_files", "discards_files", "has_run_command")
    conditions = (*where, Q(**{name: getattr(session, name) for name in deciding_columns}))
    if cause.reason == Reason.OOM and session.update_and_mark_due(*conditions):
        runs.fail_out_of_memory(session, actor)
    arguments: dict[str, Any] = {"cause": cause, "final_snapshot_id": final_id or inherited_id}
    won = session.transition_to(transition, *conditions, reason=str(cause), actor=actor, **arguments)
    if won and final_id:
        begin_final_snapshot(session, f"{session} has ended", actor)
    elif won and inherited_id and session.has_name:
        snapshots.keep_for_name(inherited_id, session.line_id)
    elif won and not session.final_snapshot_id:
        release_snapshots_of_name(session)
    return won


def begin_final_snapshot(session: Session, reason: str, actor: str, **settings: Any) -> Snapshot:
    """Create the snapshot that `final_snapshot_id` names. It is free unless it was asked for or is named."""
    kept_for = KeptFor.NAME if session.has_name else KeptFor.RECOVERY
    kept_for = KeptFor.OWNER if session.wants_final_snapshot else kept_for
    origin = Snapshot.Origin.POD if session.workspace == Session.Workspace.IN_POD else Snapshot.Origin.STORE
    columns = {"id": session.final_snapshot_id, "trigger": Snapshot.Trigger.FINAL, **session.snapshot_columns}
    columns |= {"kept_for": kept_for, "origin": origin, "target_id": session.line_id}
    columns |= {"expires_at": session.retained_until if kept_for == KeptFor.NAME else None, **settings}
    return snapshots.create(session.template, reason=reason, actor=actor, **columns)


def release_snapshots_of_name(session: Session) -> None:
    """Stop keeping, and charging for, the snapshots that were kept for its name before this session began."""
    if session.line_id and session.restart_of:
        snapshots.stop_keeping(Q(created_at__lt=session.created_at, target_id=session.line_id))


def _should_keep_files(session: Session, cause: Cause) -> bool:
    """Return whether the session's files can and should be saved when it ends with this cause."""
    if session.discards_files or (session.workspace == Session.Workspace.IN_POD and cause.is_failure):
        return False
    if cause.reason == Reason.PAUSED or (session.has_id_as_name and session.state == State.PAUSED):
        return cause.reason != Reason.CLIENT_DELETE or bool(session.wants_final_snapshot)
    choice = session.wants_final_snapshot
    return cause.reason != Reason.CLIENT_DELETE if choice is None else choice
