"""Reads what is, compares it with what should be, and writes the difference."""

from collections.abc import Sequence
from datetime import datetime, timedelta

from django.db import transaction
from django.db.models import Q
from django.utils import timezone
from msgspec.structs import replace

from environments.controller import guests, pod_actions
from environments.kinds.sandboxes import clock, decisions, leftovers, pausing, quotas, saving
from environments.kinds.sandboxes.endings import end
from environments.kinds.sandboxes.models import STARTING_STATES, Cause, Reason, Session, sessions
from environments.kinds.sandboxes.pods import session_spec
from environments.nodes import models as nodes
from environments.nodes.models import Node
from environments.runs import guests as wants
from environments.runtime import current
from environments.runtime.pod import Pod
from environments.runtime.spec import MAIN
from environments.runtime.workloads import RuntimeUnavailable
from environments.snapshots import lifecycle as snapshots
from environments.snapshots.models import BEING_SAVED, Snapshot
from environments.volumes import lifecycle as volumes
from environments.workloads import pod_addresses
from environments.workloads.logs import last_words
from environments.workloads.models import route_to
from kimo.core.crypto import Unreadable
from kimo.core.errors import Invalid
from kimo.core.scheduling import deadlines
from projects.models import Halt, project_admits
from projects.webhooks.lifecycle import emit

TEARDOWN_DEADLINE = timedelta(seconds=60)
STATUS_LAG = timedelta(seconds=3)
State, Workspace = Session.State, Session.Workspace


def reconcile(session_id: str, actor: str) -> None:
    session = sessions().filter(pk=session_id).first()
    if session is None:
        pod_actions.forsake(Session.kind, session_id)
        return
    heed_facts(session, actor)
    try:
        pods = pod_actions.read(session.owner)
    except RuntimeUnavailable as outage:
        if session.state == State.PROVISIONING:
            _wait_or_give_up(session, None, outage.message, actor)
        raise
    pod = next((each for each in pods if each.ref.role == MAIN), None)
    node = nodes.find(pod.node if pod else session.node)
    if session.state == State.PROVISIONING:
        _provision(session, pod, node, actor)
        if not (pod or session.live):  # It may have got a pod just before it was given up.
            pods = pod_actions.read(session.owner)
    if session.started:
        _watch_over(session, pod, node, actor)
    if session.started:
        is_in_doubt = session.is_turning or session.guest_wanted_since or (node and node.problem)
        is_settled = bool(session.pod_ip) and not (is_in_doubt or session.evict_at)
        deadlines.reschedule(session, is_settled=is_settled, after=wants.next_look(session))
    elif session.state in STARTING_STATES:
        after = guests.RETRY if pod and pod.serving else deadlines.RECHECK
        deadlines.reschedule(session, is_settled=False, after=after)
    else:
        wait = _tear_down(session, pods, node, actor)
        deadlines.reschedule(session, is_settled=wait is None, after=wait or deadlines.RECHECK)


def heed_facts(session: Session, actor: str) -> None:
    """Take the arrows that follow from its project, its quotas and the time."""
    is_starting = session.state in STARTING_STATES
    if (is_starting or session.started) and (halt := session.project.halt):
        cause = Cause(Reason.OPERATOR_TERMINATED if halt == Halt.DISABLED else Reason.SPEND_CAP, halt)
        end(session, cause, ~project_admits(), actor=actor)
    elif is_starting and (excess := quotas.excess(session)):
        end(session, Cause(Reason.QUOTA_EXCEEDED, excess), actor=actor)
    else:
        clock.catch_up(session, actor)


def _provision(session: Session, pod: Pod | None, node: Node | None, actor: str) -> None:
    if pod and pod.has_run_command and not session.definition.runs_nothing:
        session.note(has_run_command=True)
    try:
        if pod is None:
            current.workloads().create(session_spec(session))
            session.confirm_pod(workspace=Workspace.STORED)
        elif cause := decisions.loss(pod, node) or _node_failure(session, node):
            _end_with_last_words(session, cause, pod, actor)
            return
        elif pod.gated:
            # The pod is older than this write. So whoever ends the session sees it, and waits for it to go.
            if session.amend(due_at=deadlines.soon()):
                current.workloads().let_through(pod)
        elif pod.serving:
            pod_addresses.take_address(pod)
            by = {"reason": ". ".join(filter(None, ["The guest answers", pod.warning])), "actor": actor}
            unchanged = Q(max_lifetime_s=session.max_lifetime_s)
            session.move(Session.run, project_admits(), unchanged, pod=pod, guest=guests.start(pod), **by)
            return
        snapshots.serve([pod] if pod else [])
        progress = pod.explain() if pod else session.reason
    except (guests.NotYet, RuntimeUnavailable) as delay:
        progress = delay.message
    except guests.CannotStart as problem:
        if _has_lasted(session.troubled_since):
            end(session, Cause(Reason.GUEST_PANIC, problem.message), actor=actor)
        else:
            session.note(troubled_since=session.troubled_since or timezone.now())
        return
    except (Invalid, Unreadable) as refusal:
        end(session, Cause(Reason.GUEST_PANIC, f"Its pod cannot be made: {refusal.message}"), actor=actor)
        return
    _wait_or_give_up(session, pod, progress, actor)


def _wait_or_give_up(session: Session, pod: Pod | None, progress: str, actor: str) -> None:
    if cause := decisions.lateness(
        session, pod, progress, timezone.now() - saving.restore_allowance(session)
    ):
        end(session, cause, actor=actor)
    else:
        session.note(reason=progress)


def _watch_over(session: Session, pod: Pod | None, node: Node | None, actor: str) -> None:
    if cause := decisions.loss(pod, node) or _node_failure(session, node):
        _end_with_last_words(session, cause, pod, actor)
        return
    assert pod
    # Readiness counts only at the start: a run may stop and start what listens on a port.
    session.note(**route_to(pod_addresses.vet(session, replace(pod, ready=True), has_served=True)))
    _heed_drain(session, node)
    pausing.align(session, pod, actor)
    if session.state != State.PAUSED:
        _check_guest(session, pod, actor)


def _node_failure(session: Session, node: Node | None) -> Cause | None:
    if not (node and node.problem):
        return None
    is_doubtful = not decisions.is_surely_down(node, timezone.now())
    if is_doubtful and (not session.guest or guests.probe(session.guest)):
        return None
    # The row may be older than an outage in which the node recovered.
    is_well = any(host.uid == node.uid and not host.problem for host in current.nodes().list(node.name))
    return None if is_well else decisions.host_failure(node)


def _heed_drain(session: Session, node: Node | None) -> None:
    evict_at = node and (node.notice_until if session.preemptible else node.deadline)
    if evict_at != session.evict_at:
        with transaction.atomic():
            won = session.amend(Q(evict_at=session.evict_at), evict_at=evict_at)
            if won and evict_at and session.preemptible:
                emit("session.drain_notice", session.pk, session.summary() | {"state": session.state})


def _check_guest(session: Session, pod: Pod, actor: str) -> None:
    try:
        contact = wants.answer_want(session, pod)
    except guests.CannotStart as problem:
        if _has_lasted(session.guest_wanted_since):
            end(session, Cause(Reason.GUEST_PANIC, problem.message), actor=actor)
        return
    if contact and contact != session.guest_contact:
        end(session, Cause(Reason.GUEST_PANIC, "Its guest died. A command may have killed it"), actor=actor)
    elif contact:
        wants.adopt(session, contact, pod, actor)


def _has_lasted(failing_since: datetime | None) -> bool:
    """An exec also fails in a pod that is ending, and the runtime may be about to say why."""
    return failing_since is not None and timezone.now() - failing_since > STATUS_LAG


def _end_with_last_words(session: Session, cause: Cause, pod: Pod | None, actor: str) -> None:
    if pod and cause.reason == Reason.GUEST_PANIC:
        session.note(last_logs=last_words(session, pod))
        if session.started and session.definition.runs_nothing:
            cause = cause._replace(
                detail="Its first process, an idle `sh`, was killed. A run may have done that"
            )
    end(session, cause, actor=actor)


def _tear_down(session: Session, pods: Sequence[Pod], node: Node | None, actor: str) -> timedelta | None:
    """Remove its pod, and then see to its files. Returns when to look again, or None if nothing is left."""
    trouble, final = "It is still terminating", snapshots.find(session.final_snapshot_id)
    own = [pod for pod in pods if pod.ref.role == MAIN]
    if session.workspace == Workspace.IN_POD and final and final.state == Snapshot.State.CREATING:
        saving.make_way(session, own)
        return deadlines.RECHECK
    if own and session.workspace in (Workspace.REMOVING, Workspace.REMOVED):
        # This pod was made late, and has made its folder again. So no removal from before it counts.
        pod_actions.keep_only(None, [pod for pod in pods if pod not in own])
        session.amend(workspace=Workspace.REMOVING)
    try:
        is_gone = pod_actions.clear(session.ref, own)
    except RuntimeUnavailable as refusal:  # It did list the pods, so this is no outage.
        is_gone, trouble = False, refusal.message.rstrip(".")
    if is_gone:
        _finish(session, final, actor)
        wait = leftovers.tend(session, final, pods, actor)
        return deadlines.RECHECK if session.live else wait
    if session.state == State.STOPPING:
        since, grace = (
            session.troubled_since or timezone.now(),
            timedelta(seconds=own[0].grace_s if own else 0),
        )
        if cause := _node_failure(session, node):
            end(session, cause, actor=actor)
        elif timezone.now() - since > TEARDOWN_DEADLINE + grace:
            end(session, Cause(Reason.HOST_FAILURE, f"Its pod could not be removed. {trouble}"), actor=actor)
        elif not session.troubled_since:
            session.amend(troubled_since=since)
    return deadlines.RECHECK


@transaction.atomic
def _finish(session: Session, final: Snapshot | None, actor: str) -> None:
    """With its pod gone, stop it. If its owner asked for a final snapshot, that must be ready first."""
    awaited = final.state if final and session.wants_final_snapshot else None
    if session.state == State.STOPPING and final and awaited == Snapshot.State.ERROR:
        is_kept = session.workspace == Workspace.STORED and not session.discards_files
        kept = ". Its workspace is kept" if is_kept else ""
        cause = Cause(Reason(session.state_reason), f"Its final snapshot failed. {final.reason}{kept}")
        session.move(Session.fail, reason=str(cause), actor=actor, cause=cause)
    elif session.state == State.STOPPING and awaited not in BEING_SAVED:
        session.move(Session.finish, reason=session.reason, actor=actor)
    if session.volume_id:
        volumes.detach(session.volume_id, session.pk, actor=actor)
