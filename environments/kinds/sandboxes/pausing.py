"""Makes a session's pod follow its last pause or resume."""

import asyncio
from contextlib import suppress
from datetime import timedelta

from django.conf import settings
from django.db import transaction
from django.utils import timezone

from billing.tiers import get_tier
from environments.kinds.sandboxes.endings import end
from environments.kinds.sandboxes.models import STARTED, Cause, Reason, Session
from environments.runs import lifecycle as runs
from environments.runs import queue
from environments.runs.guests import LONGEST_SILENCE
from environments.runtime import current
from environments.runtime.pod import Pod
from environments.runtime.workloads import RuntimeUnavailable
from kimo.core.errors import KimoError


def align(session: Session, pod: Pod, actor: str, patience_s: float = 2) -> None:
    """The guest stops the processes. The runtime takes the CPU away, since a guest can be subverted."""
    is_paused = session.state == Session.State.PAUSED
    if not session.started or not (session.is_turning or (pod.frozen and not is_paused)):
        return
    obstacle = _freeze(session, pod, actor, patience_s) if is_paused else _thaw(session, pod, patience_s)
    with transaction.atomic():
        if obstacle:
            is_current = _wait_or_give_up(session, obstacle, actor)
        elif is_current := session.update_if_current(
            applied_turn=session.turn, troubled_since=None, reason=_last_reason(session)
        ):
            queue.promote(session)
    if not is_current:  # This came late, and may have undone the next turn.
        Session.objects.filter(STARTED, pk=session.pk).update(applied_turn=-1, due_at=timezone.now())


def _freeze(session: Session, pod: Pod, actor: str, patience_s: float) -> Cause | None:
    if not pod.frozen:
        runs.kill_cancelled(session, actor)
    silence = _tell_guest(session, patience_s, frozen=True)
    return None if current.workloads().freeze(pod) else silence


def _thaw(session: Session, pod: Pod, patience_s: float) -> Cause | None:
    runtime, cause = current.workloads(), "Its node has yet to give its CPU back"
    try:
        runtime.thaw(pod, get_tier(session.tier).cpu)
    except RuntimeUnavailable as refusal:  # It did list the pod, so this is no outage.
        cause = f"Its CPU cannot be given back ({refusal.message})"
    if any(each.frozen for each in runtime.list(session.pk)):
        return Cause(Reason.CAPACITY_UNAVAILABLE, cause)
    session.update_if_current(thawed_turn=session.turn)
    return _tell_guest(session, patience_s, frozen=False)


def _tell_guest(session: Session, patience_s: float, *, frozen: bool) -> Cause | None:
    with suppress(KimoError):
        if guest := session.guest:
            asyncio.run(guest.within(patience_s).freeze(session.turn, frozen=frozen))
            return None
    return Cause(
        Reason.GUEST_PANIC, f"Its guest does not answer, so it cannot {'pause' if frozen else 'resume'}"
    )


def _wait_or_give_up(session: Session, obstacle: Cause, actor: str) -> bool:
    now = timezone.now()
    since = session.troubled_since or now
    lacks_cpu = obstacle.reason == Reason.CAPACITY_UNAVAILABLE
    if now - since > (timedelta(seconds=settings.START_DEADLINE_S) if lacks_cpu else LONGEST_SILENCE):
        return end(session, obstacle, actor=actor)
    return session.update_if_current(applied_turn=-1, troubled_since=since, reason=obstacle.detail)


def _last_reason(session: Session) -> str:
    """That of its last arrow, over which an obstacle may have been written."""
    return session.trace.latest("id").reason if session.troubled_since else session.reason
