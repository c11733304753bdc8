"""From a cause to the arrows that end a session, whatever state it is in."""

from collections.abc import Callable
from typing import Any

from django.db import transaction
from django.db.models import Q

from environments.sandboxes.models import STARTING_STATES, Cause, Reason, Session
from environments.snapshots import lifecycle as snapshots
from environments.snapshots.models import Snapshot
from kimo.core.ids import new_id
from kimo.core.machine import Columns, Condition

State = Session.State


@transaction.atomic
def end(session: Session, cause: Cause, *where: Condition, actor: str) -> bool:
    """False means that another writer came first."""
    by: dict[str, Any] = {"reason": str(cause), "actor": actor, "cause": cause}
    if session.state in STARTING_STATES or (cause.is_failure and session.state != State.PAUSED):
        won = session.move(Session.fail, *where, **by)
    elif session.state == State.SNAPSHOTTING:
        if cause.reason == Reason.POLICY_VIOLATION:
            return session.amend(*where, pending_end=cause)
        return bool(session.pending_end) or session.amend(
            *where, Q(pending_end__isnull=True), pending_end=cause
        )
    elif (won := close(session, Session.stop, cause, *where, actor=actor)) and cause.is_failure:
        session.move(Session.fail, **by)
    if won:
        session.hurry()
    return won


@transaction.atomic
def close(
    session: Session, arrow: Callable[..., Columns], cause: Cause, *where: Condition, actor: str
) -> bool:
    """Stop or expire, with the final snapshot if one is owed."""
    is_owed = session.final_snapshot and not (cause.is_failure or cause.reason == Reason.POLICY_VIOLATION)
    final_id = new_id(Snapshot.id_prefix) if is_owed else ""
    won = session.move(arrow, *where, reason=str(cause), actor=actor, cause=cause, final_snapshot_id=final_id)
    if won and is_owed:
        reason = f"{session} is ending, and has final_snapshot"
        snapshots.begin(
            session.template, id=final_id, is_owed=True, reason=reason, actor=actor, **session.lineage
        )
    return won
