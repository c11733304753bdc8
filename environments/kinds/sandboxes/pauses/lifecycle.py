"""The operations on a session that can be paused for any length of time. `pause_policy` says how."""

from typing import Any

from django.db import transaction
from django.db.models import Exists, F, OuterRef, Q, QuerySet
from django.utils import timezone

from environments.kinds.sandboxes import deadlines, lifecycle, restarts
from environments.kinds.sandboxes.endings import end
from environments.kinds.sandboxes.models import MAX_LIFETIME_S, Cause, Reason, Session
from environments.snapshots import lifecycle as snapshots
from environments.snapshots.models import BEING_SAVED, Snapshot
from kimo.core.errors import InvalidTransition, TryAgainSoon

FILES_ONLY = Cause(Reason.PAUSED, "It was paused without its memory")
State = Session.State


def find_latest(rows: QuerySet[Session], session_id: str, actor: str) -> Session | None:
    """Return the session with this id, or the last one woken in its place, after applying its deadlines."""
    matches = rows.filter(Q(pk=session_id) | Q(line_id=session_id, has_name=True))
    if session := max(matches, key=lambda each: each.has_name, default=None):
        deadlines.end_if_overdue(session, actor)
    return session


def is_paused(session: Session) -> bool:
    """Return whether the session can be resumed: from its memory, or from the files that its name keeps."""
    return session.state == State.PAUSED or restarts.can_wake(session)


def match_paused() -> Q:
    """Return the condition of `is_paused`, without the sleeping sessions that their users have named."""
    final = Snapshot.objects.filter(pk=OuterRef("final_snapshot_id"))
    saved = final.filter(state__in=(*BEING_SAVED, Snapshot.State.READY)).exclude(
        expires_at__lte=timezone.now()
    )
    has_files = Q(Exists(saved)) | Q(Exists(final), workspace=Session.Workspace.STORED)
    return Q(state=State.PAUSED) | Q(has_files, has_name=True, name=F("line_id"), discards_files=False)


@transaction.atomic
def pause(session: Session, *, actor: str, keep_memory: bool = True) -> None:
    """Pause a running session until it is resumed or deleted. Raises InvalidTransition in any other state.

    Raises TryAgainSoon while it starts or a snapshot is captured.
    """
    _lock(session, actor)
    if session.accepts_runs and session.state in session.transitional_states:
        raise TryAgainSoon(f"The session is {session.state}.", session.pk)
    if session.state != State.RUNNING:
        raise InvalidTransition(f"Cannot pause this session: it is {session.state}.")
    if keep_memory:
        lifecycle.pause(session, actor=actor, is_lasting=True)
    else:
        _drop_memory(session, actor)


def resume(
    session: Session, timeout_s: float, *, actor: str, keep_memory: bool = True, **settings: Any
) -> Session:
    """Make a paused session run for `timeout_s`, or a running one for at least that, and return it.

    If its memory is gone, or is not to be kept, the result is a new session with its files and `settings`.
    Raises TryAgainSoon while those files are being saved, and InvalidTransition if there are none.
    """
    with transaction.atomic():
        _lock(session, actor)
        if session.state == State.PAUSED and keep_memory:
            assert session.started_at
            lifecycle.resume(session, actor=actor)
            age_s = (timezone.now() - session.started_at).total_seconds()
            lifecycle.set_time_left(session, min(timeout_s, MAX_LIFETIME_S - age_s - 1), actor=actor)
            return session
        if session.state == State.PAUSED:
            _drop_memory(session, actor)
    if session.state == State.PAUSED:
        raise TryAgainSoon("A snapshot of the session is being captured.", session.pk)
    if not session.accepts_runs:
        return lifecycle.wake(session, actor=actor, max_lifetime_s=timeout_s, **settings)
    lifecycle.set_time_left(session, timeout_s, actor=actor, at_least=True)
    return session


def resume_for_request(session: Session, actor: str) -> Session:
    """Return the session, after resuming it if it is paused and is meant to resume on a request."""
    if session.auto_resume_s and is_paused(session):
        return resume(session, session.auto_resume_s, actor=actor)
    return session


@transaction.atomic
def set_retention(session: Session, seconds: float | None, *, actor: str) -> None:
    """Set for how long the session's files are kept in a pause, this one included. None is for ever."""
    final_id = session.final_snapshot_id
    snapshots.lock(final_id)  # A snapshot's transition locks it before its session.
    _lock(session, actor)
    if session.final_snapshot_id != final_id or not (session.accepts_runs or is_paused(session)):
        raise TryAgainSoon("The session has just changed.", session.pk)
    session.update_if_current(paused_retention_s=seconds)
    snapshots.set_expiry_for_name(final_id, session.retained_until)


def _drop_memory(session: Session, actor: str) -> None:
    """End the locked session so that it sleeps with its files."""
    session.update_and_mark_due(**session.id_as_name_columns())
    end(session, FILES_ONLY, actor=actor)


def _lock(session: Session, actor: str) -> None:
    """Reload the session, lock its row until the transaction ends, and apply its deadlines."""
    session.refresh_from_db(from_queryset=Session.objects.select_for_update(no_key=True))
    deadlines.end_if_overdue(session, actor)
