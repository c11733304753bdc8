"""Reads what is, compares it with what should be, and writes the difference."""

from datetime import datetime, timedelta

from django.db import transaction
from django.db.models import Q
from django.utils import timezone
from msgspec.structs import replace

from environments.controller import guests, pod_actions
from environments.kinds.sandboxes import clock, decisions, pausing, quotas, saving, teardown
from environments.kinds.sandboxes.decisions import Step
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
from environments.workloads import pod_addresses
from environments.workloads.logs import last_log_lines
from environments.workloads.models import route_to
from kimo.core.crypto import Unreadable
from kimo.core.errors import Invalid
from kimo.core.scheduling import deadlines
from projects.models import Halt, project_admits
from projects.webhooks.lifecycle import emit

STATUS_LAG = timedelta(seconds=3)
State = Session.State


def reconcile(session_id: str, actor: str) -> None:
    session = sessions().filter(pk=session_id).first()
    if session is None:
        pod_actions.delete_orphans(Session.kind, session_id)
        return
    apply_project_policy(session, actor)
    try:
        pods = pod_actions.list_and_label(session.owner)
    except RuntimeUnavailable as outage:
        if session.state == State.PROVISIONING:
            _wait_or_give_up(session, None, outage.message, actor)
        raise
    pod = next((each for each in pods if each.ref.role == MAIN), None)
    node = nodes.find(pod.node if pod else session.node)
    if session.state == State.PROVISIONING:
        _provision(session, pod, node, actor)
        if not (pod or session.live):  # It may have got a pod just before it was given up.
            pods = pod_actions.list_and_label(session.owner)
    if session.started:
        _take_step(session, pod, node, actor)
    if session.started:
        is_in_doubt = session.is_turning or session.guest_wanted_since or (node and node.problem)
        is_settled = bool(session.pod_ip) and not (is_in_doubt or session.evict_at)
        deadlines.reschedule(session, is_settled=is_settled, after=wants.next_look(session))
    elif session.state in STARTING_STATES:
        after = guests.RETRY if pod and pod.serving else deadlines.REQUEUE_AFTER
        deadlines.reschedule(session, is_settled=False, after=after)
    else:
        wait = teardown.tear_down(session, pods, node, actor)
        deadlines.reschedule(session, is_settled=wait is None, after=wait or deadlines.REQUEUE_AFTER)


def apply_project_policy(session: Session, actor: str) -> None:
    """Take the arrows that follow from its project, its quotas and the time."""
    is_starting = session.state in STARTING_STATES
    if (is_starting or session.started) and (halt := session.project.halt):
        cause = Cause(Reason.OPERATOR_TERMINATED if halt == Halt.DISABLED else Reason.SPEND_CAP, halt)
        end(session, cause, ~project_admits(), actor=actor)
    elif is_starting and (excess := quotas.excess(session)):
        end(session, Cause(Reason.QUOTA_EXCEEDED, excess), actor=actor)
    else:
        clock.catch_up(session, actor)


def _take_step(session: Session, pod: Pod | None, node: Node | None, actor: str) -> Step:
    """Take the next step of a session that is provisioning or has started, and return which that was."""
    is_node_down = pod is not None and not pod.gone and teardown.is_node_down(session, node)
    step, cause = decisions.next_step(session, pod, node, is_node_down=is_node_down)
    match step:
        case Step.CREATE_POD:
            current.workloads().create(session_spec(session))
            session.confirm_pod(workspace=Session.Workspace.STORED)
        # The pod is older than this write. So whoever ends the session sees it, and waits for it to go.
        case Step.UNGATE_POD if pod and session.update_if_current(due_at=deadlines.due_soon()):
            current.workloads().let_through(pod)
        case Step.START if pod:
            pod_addresses.take_address(pod)
            by = {"reason": ". ".join(filter(None, ["The guest answers", pod.warning])), "actor": actor}
            conditions = project_admits(), Q(max_lifetime_s=session.max_lifetime_s)
            session.transition_to(Session.run, *conditions, pod=pod, guest=guests.start(pod), **by)
        case Step.ROUTE if pod:
            _watch_over(session, pod, node, actor)
        case Step.END if cause:
            _end_with_last_words(session, cause, pod, actor)
    return step


def _provision(session: Session, pod: Pod | None, node: Node | None, actor: str) -> None:
    if pod and pod.has_run_command and not session.definition.runs_nothing:
        session.update_if_changed(has_run_command=True)
    try:
        if _take_step(session, pod, node, actor) in (Step.START, Step.END):
            return
        snapshots.serve([pod] if pod else [])
        progress = pod.explain() if pod else session.reason
    except (guests.GuestNotReady, RuntimeUnavailable) as delay:
        progress = delay.message
    except guests.GuestFailed as problem:
        if _has_lasted(session.troubled_since):
            end(session, Cause(Reason.GUEST_PANIC, problem.message), actor=actor)
        else:
            session.update_if_changed(troubled_since=session.troubled_since or timezone.now())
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
        session.update_if_changed(reason=progress)


def _watch_over(session: Session, pod: Pod, node: Node | None, actor: str) -> None:
    # Readiness counts only at the start: a run may stop and start what listens on a port.
    session.update_if_changed(
        **route_to(pod_addresses.verify(session, replace(pod, ready=True), has_served=True))
    )
    _heed_drain(session, node)
    pausing.align(session, pod, actor)
    if session.state != State.PAUSED:
        _check_guest(session, pod, actor)


def _heed_drain(session: Session, node: Node | None) -> None:
    evict_at = node and (node.notice_until if session.preemptible else node.deadline)
    if evict_at != session.evict_at:
        with transaction.atomic():
            won = session.update_if_current(Q(evict_at=session.evict_at), evict_at=evict_at)
            if won and evict_at and session.preemptible:
                emit("session.drain_notice", session.pk, session.event_data() | {"state": session.state})


def _check_guest(session: Session, pod: Pod, actor: str) -> None:
    try:
        contact = wants.answer_want(session, pod)
    except guests.GuestFailed as problem:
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
        session.update_if_changed(last_logs=last_log_lines(session, pod))
        if session.started and session.definition.runs_nothing:
            cause = cause._replace(
                detail="Its first process, an idle `sh`, was killed. A run may have done that"
            )
    end(session, cause, actor=actor)
