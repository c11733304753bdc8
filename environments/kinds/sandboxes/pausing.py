"""Pauses and resumes pods. The guest stops the processes, but can be subverted, so the CPU is taken too."""

import asyncio
from contextlib import suppress

from django.db import transaction
from django.db.models import Q
from django.utils import timezone

from billing.tiers import get_tier
from environments.controller.pod_actions import start_timeout
from environments.kinds.sandboxes.endings import end
from environments.kinds.sandboxes.models import STARTED, Cause, Reason, Session
from environments.runs import lifecycle as runs
from environments.runs import queue
from environments.runs.guest_requests import MAX_GUEST_SILENCE
from environments.runtime import current
from environments.runtime.pod import Pod
from environments.runtime.workloads import RuntimeUnavailable
from environments.snapshots import lifecycle as snapshots
from kimo.core.errors import KimoError

FREEZE_REFUSED = "The cluster has refused to lower its CPU limit"
THAWED_FOR_CAPTURE = "Its guest has CPU while a snapshot is captured"


def sync_pod(session: Session, pod: Pod, actor: str, timeout_s: float = 2) -> None:
    """Freeze or thaw the pod to match the session, and record the result. A lasting problem ends it."""
    is_paused = session.state == Session.State.PAUSED
    if session.is_pausing_or_resuming or (session.started and pod.frozen and not is_paused):
        _apply_transition(session, pod, actor, timeout_s)
    elif is_paused and session.is_being_captured:
        _lend_cpu(session, pod)
    elif is_paused and pod.frozen:
        _record_freeze(session, pod)
    elif is_paused and Session.objects.filter(session.precondition(), pk=session.pk).exists():
        _take_cpu(session, pod)  # No resume explains this, so the freeze was refused, or undone from outside.


def _apply_transition(session: Session, pod: Pod, actor: str, timeout_s: float) -> None:
    """Apply the session's last pause or resume to its pod, and record that or the problem."""
    is_paused = session.state == Session.State.PAUSED
    problem = _freeze(session, pod, actor, timeout_s) if is_paused else _thaw(session, pod, timeout_s)
    with transaction.atomic():
        if problem:
            is_current = _wait_or_end(session, problem, actor)
        else:
            applied = {"applied_pause_serial": session.pause_serial, "troubled_since": None}
            if is_current := session.update_if_current(**applied, reason=_transition_reason(session)):
                queue.enqueue_next(session)
    if not is_current:  # This came late, and may have undone a later pause or resume.
        Session.objects.filter(STARTED, pk=session.pk).update(applied_pause_serial=-1, due_at=timezone.now())


def _freeze(session: Session, pod: Pod, actor: str, timeout_s: float) -> Cause | None:
    """Stop the pod's processes and take its CPU away. Returns None, or why they may still be running."""
    if not pod.frozen:
        runs.kill_cancelled(session, actor)
    guest_problem = _tell_guest(session, timeout_s, frozen=True)
    return None if _take_cpu(session, pod) else guest_problem


def _take_cpu(session: Session, pod: Pod) -> bool:
    """Have the runtime freeze the pod, and record whether that holds. Returns whether it leaves no CPU."""
    runtime = current.workloads()
    leaves_none = runtime.freeze(pod)
    for each in runtime.list(session.pk):
        if each.uid == pod.uid and not each.ended_or_terminating:
            _record_freeze(session, each)
    return leaves_none


def _lend_cpu(session: Session, pod: Pod) -> None:
    """Give a paused pod its CPU back, at the running price, so that its guest can send a snapshot.

    The processes that the guest has stopped stay so.
    """
    if pod.frozen:
        current.workloads().thaw(pod, get_tier(session.tier).cpu)
    else:
        session.update_if_changed(freeze_problem=THAWED_FOR_CAPTURE)
    snapshots.enqueue_reconcile(session.last_snapshot_id)


def _record_freeze(session: Session, pod: Pod) -> None:
    """Store why the paused session's pod may still have its CPU, or that it has none. That sets its price."""
    problem = pod.freeze_problem if pod.frozen else FREEZE_REFUSED
    if problem != session.freeze_problem:
        # An older view of the pod must not raise the price again after a newer one has lowered it.
        is_latest = Q(freeze_problem=session.freeze_problem) if problem else Q()
        session.update_if_current(is_latest, freeze_problem=problem)


def _thaw(session: Session, pod: Pod, timeout_s: float) -> Cause | None:
    """Give the pod its CPU back and continue its processes. Returns None, or why that has not worked."""
    runtime, detail = current.workloads(), "Its node has yet to give its CPU back"
    try:
        runtime.thaw(pod, get_tier(session.tier).cpu)
    except RuntimeUnavailable as error:  # The runtime has just listed the pod, so this is no outage.
        detail = f"Its CPU cannot be given back ({error.message})"
    if any(each.frozen for each in runtime.list(session.pk)):
        return Cause(Reason.CAPACITY_UNAVAILABLE, detail)
    session.update_if_current(thawed_pause_serial=session.pause_serial)
    return _tell_guest(session, timeout_s, frozen=False)


def _tell_guest(session: Session, timeout_s: float, *, frozen: bool) -> Cause | None:
    """Ask the guest to stop or continue the pod's processes. Returns None, or a cause if it is silent."""
    with suppress(KimoError):
        if guest := session.guest:
            asyncio.run(guest.with_timeout(timeout_s).freeze(session.pause_serial, frozen=frozen))
            return None
    verb = "pause" if frozen else "resume"
    return Cause(Reason.GUEST_PANIC, f"Its guest does not answer, so it cannot {verb}")


def _wait_or_end(session: Session, problem: Cause, actor: str) -> bool:
    """Record why a pause or resume is stuck, or end the session if that lasts. False means a lost race."""
    now = timezone.now()
    since = session.troubled_since or now
    lacks_cpu = problem.reason == Reason.CAPACITY_UNAVAILABLE
    if now - since > (start_timeout() if lacks_cpu else MAX_GUEST_SILENCE):
        return end(session, problem, actor=actor)
    return session.update_if_current(applied_pause_serial=-1, troubled_since=since, reason=problem.detail)


def _transition_reason(session: Session) -> str:
    """Return the reason of the session's last transition, which a problem may have overwritten in its row."""
    return session.trace.latest("id").reason if session.troubled_since else session.reason
