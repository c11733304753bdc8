"""Ends or pauses sessions that are idle, too old or due for eviction. Nothing here calls the runtime."""

from collections.abc import Collection
from datetime import timedelta

from django.db import transaction
from django.db.models import F, Q, Value
from django.db.models.functions import Greatest, Least
from django.utils import timezone

from environments.kinds.sandboxes.endings import apply_end_transition, end
from environments.kinds.sandboxes.models import STARTED, Cause, Reason, Session
from environments.kinds.sandboxes.pause_policy import OnTimeout
from kimo.core.scheduling.deadlines import MAX_PER_TICK

State = Session.State
NEXT_DEADLINE = Least("idle_at", "expires_at", "evict_at")


def apply_deadlines(actor: str) -> None:
    """End the started sessions that have a deadline in the past, up to MAX_PER_TICK of them."""
    overdue = Session.objects.alias(next=NEXT_DEADLINE).filter(STARTED, next__lte=timezone.now())
    for session in overdue[:MAX_PER_TICK]:
        end_if_overdue(session, actor)


def end_if_overdue(session: Session, actor: str) -> None:
    """End a running or paused session if a deadline has passed. The earliest deadline gives the cause."""
    deadlines = [at for at in (session.expires_at, session.evict_at, session.idle_at) if at]
    if session.state not in (State.RUNNING, State.PAUSED) or (first := min(deadlines)) > timezone.now():
        return
    if first == session.expires_at:
        _expire(session, actor)
    elif first == session.evict_at:
        cause = Cause(Reason.HOST_MAINTENANCE, "Its node was drained for maintenance. Start another")
        end(session, cause, Q(evict_at=first), actor=actor)
    elif session.state == State.PAUSED:
        end(session, Cause(Reason.IDLE_TIMEOUT, "It was paused for an hour, which is the limit"), actor=actor)
    else:
        _stop_if_idle(session, actor)


def record_activity(timeouts_s: Collection[tuple[str, float]]) -> None:
    """Restart the idle timeout for each (session id, timeout), without notifying other processes."""
    for session_id, timeout_s in timeouts_s:
        idle_at = Value(timezone.now() + timedelta(seconds=timeout_s))
        running = Session.objects.filter(pk=session_id, state__in=Session.run_states)
        running.update(idle_at=Greatest(F("idle_at"), idle_at))


def _expire(session: Session, actor: str) -> None:
    """End or pause a session at its lifetime, unless that was just moved. Only a running one is `expired`."""
    cause = Cause(Reason.MAX_LIFETIME, f"It reached its max_lifetime_s, {session.max_lifetime_s:g} s")
    unchanged = Q(expires_at=session.expires_at)
    if session.state == State.PAUSED:
        end(session, cause, unchanged, actor=actor)
    elif session.on_timeout == OnTimeout.PAUSE:
        reason = "Paused at its timeout"
        if session.transition_to(Session.pause, unchanged, reason=reason, actor=actor, is_lasting=True):
            session.enqueue_reconcile()
    elif apply_end_transition(session, Session.expire, cause, unchanged, actor=actor):
        session.enqueue_reconcile()


def _stop_if_idle(session: Session, actor: str) -> None:
    """Stop a session whose idle timeout has passed, or restart that timeout if it has unfinished runs."""
    with transaction.atomic():
        # This write locks the row, as creating a run does, so the query below misses no run.
        if not session.update_if_current(Q(idle_at=session.idle_at), idle_at=session.idle_from_now()):
            return
        if not session.unfinished_runs().exists():
            detail = f"It was not used for its idle_timeout_s, {session.idle_timeout_s:g} s"
            end(session, Cause(Reason.IDLE_TIMEOUT, detail), actor=actor)
    end_if_overdue(session, actor)
