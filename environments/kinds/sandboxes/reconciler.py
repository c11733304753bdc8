"""Brings a session's row and its pod into line with each other."""

from collections.abc import Sequence
from datetime import datetime, timedelta

from django.db import transaction
from django.db.models import Q
from django.utils import timezone
from msgspec.structs import replace

from environments.catalog import isolation
from environments.controller import guests, pod_actions, ready_files
from environments.interpreter import packages
from environments.kinds.sandboxes import deadlines, decisions, pausing, quotas, snapshotting, teardown
from environments.kinds.sandboxes.decisions import SessionStep
from environments.kinds.sandboxes.egress import lifecycle as egress_lifecycle
from environments.kinds.sandboxes.egress import policy as egress_policy
from environments.kinds.sandboxes.endings import end
from environments.kinds.sandboxes.models import STARTING_STATES, Cause, Reason, Session, sessions
from environments.kinds.sandboxes.pods import session_spec
from environments.nodes import models as nodes
from environments.nodes.models import Node
from environments.runs import guest_requests as exec_guests
from environments.runtime import current
from environments.runtime.pod import Pod
from environments.runtime.spec import MAIN
from environments.runtime.workloads import RuntimeUnavailable
from environments.snapshots import lifecycle as snapshots
from environments.volumes import file_server
from environments.workloads import pod_addresses
from environments.workloads.logs import last_log_lines
from environments.workloads.models import route_to
from kimo.core.crypto import SecretUnreadable
from kimo.core.errors import Invalid
from kimo.core.scheduling.deadlines import REQUEUE_AFTER, reschedule
from projects.models import HaltReason, project_is_not_halted
from projects.webhooks.lifecycle import emit_event

# An exec also fails in a pod that is ending, and the runtime may need this long to say why.
STATUS_LAG = timedelta(seconds=3)
State = Session.State


def reconcile(session_id: str, actor: str) -> None:
    """Start, maintain or tear down the session, and schedule its next reconcile. An outage is raised."""
    session = sessions().filter(pk=session_id).first()
    if session is None:
        pod_actions.delete_orphans(Session.kind, session_id)
        return
    apply_project_policy(session, actor)
    try:
        pods = pod_actions.list_and_label(session.owner)
    except RuntimeUnavailable as outage:
        if session.state == State.PROVISIONING:
            _wait_or_time_out(session, None, outage.message, actor)
        raise
    pod = next((each for each in pods if each.ref.role == MAIN), None)
    node = nodes.find(pod.node if pod else session.node)
    if session.state == State.PROVISIONING:
        _provision(session, pod, node, actor)
        if not (pod or session.live):  # It may have got a pod just before it failed.
            pods = pod_actions.list_and_label(session.owner)
    if session.started:
        _take_step(session, pod, node, actor)
    if session.started:
        is_waiting = session.is_pausing_or_resuming or session.guest_wanted_since or (node and node.problem)
        is_settled = bool(session.pod_ip) and not (
            is_waiting or session.evict_at or session.has_paused_capture
        )
        reschedule(session, is_settled=is_settled, after=exec_guests.requeue_delay(session))
    elif session.state in STARTING_STATES:
        after = guests.RETRY_AFTER if pod and pod.serving else REQUEUE_AFTER
        reschedule(session, is_settled=False, after=after)
    else:
        wait = teardown.tear_down(session, pods, node, actor)
        reschedule(session, is_settled=wait is None, after=wait or REQUEUE_AFTER)


def apply_project_policy(session: Session, actor: str) -> None:
    """End the session for a halted project, a quota at its start, lost network isolation or a deadline."""
    is_starting = session.state in STARTING_STATES
    if (is_starting or session.started) and (halt := session.project.halt_reason):
        is_by_operator = halt in (HaltReason.DISABLED, HaltReason.NO_ISOLATION)
        cause = Cause(Reason.OPERATOR_TERMINATED if is_by_operator else Reason.SPEND_CAP, halt)
        end(session, cause, ~project_is_not_halted(), actor=actor)
    elif is_starting and (excess := quotas.explain_excess(session)):
        end(session, Cause(Reason.QUOTA_EXCEEDED, excess), actor=actor)
    elif lost := _explain_lost_isolation(session):
        end(session, lost, actor=actor)
    else:
        deadlines.end_if_overdue(session, actor)


def is_converged(session: Session, pods: Sequence[Pod]) -> bool:
    """Return whether the session matches its pods, and still has the network isolation that it asked for."""
    return decisions.is_converged(session, pods) and not _explain_lost_isolation(session)


def _explain_lost_isolation(session: Session) -> Cause | None:
    """Return why a started session with a closed network must end if that is found open, or else None."""
    is_closed = session.started and egress_policy.needs_closed_network(session)
    if is_closed and (problem := isolation.explain_open_network()):
        lost = "It is no longer offline" if session.offline else "Its egress is no longer enforced"
        return Cause(Reason.OPERATOR_TERMINATED, f"{lost}, because {problem}")
    return None


def _take_step(session: Session, pod: Pod | None, node: Node | None, actor: str) -> SessionStep:
    """Take the next step of a session that is provisioning or has started, and return which that was."""
    is_node_down = pod is not None and not pod.ended_or_terminating and teardown.is_node_down(session, node)
    step, cause = decisions.next_step(session, pod, node, is_node_down=is_node_down)
    match step:
        case SessionStep.CREATE_POD:
            egress_policy.check_enforceable(session)
            current.workloads().create(session_spec(session))
            session.confirm_pod(workspace=Session.Workspace.STORED)
        case SessionStep.UNGATE_POD if not file_server.vacate(session.volumes_by_path.values()):
            pass  # The volume's reconcile queues this one again once its file server is gone.
        # The pod exists before this write, so whoever ends the session later sees it and waits for it to go.
        case SessionStep.UNGATE_POD if pod and session.update_and_mark_due():
            current.workloads().ungate(pod)
        case SessionStep.START if pod:
            pod_addresses.clear_stale_routes(pod)
            reason = f"The guest answers. {pod.warning}" if pod.warning else "The guest answers"
            where = project_is_not_halted(), Q(max_lifetime_s=session.max_lifetime_s)
            guest = ready_files.start_guest_and_check(pod, session.definition.ready_file)
            packages.require(session.definition, pod, guest)
            session.transition_to(
                Session.mark_running, *where, reason=reason, actor=actor, pod=pod, guest=guest
            )
        case SessionStep.ROUTE if pod:
            _maintain(session, pod, node, actor)
        case SessionStep.END if cause:
            _save_logs_and_end(session, cause, pod, actor)
    return step


def _provision(session: Session, pod: Pod | None, node: Node | None, actor: str) -> None:
    """Take a provisioning session one step on. End it if its pod or guest cannot start, or it is too late."""
    if pod and pod.has_run_command and not session.definition.runs_nothing:
        session.update_if_changed(has_run_command=True)
    try:
        if _take_step(session, pod, node, actor) in (SessionStep.START, SessionStep.END):
            return
        snapshots.enqueue_restores([pod] if pod else [])
        progress = pod.describe_status() if pod else session.reason
    except (guests.GuestNotReady, RuntimeUnavailable) as delay:
        progress = delay.message
    except guests.GuestFailed as problem:
        if _is_past_status_lag(session.troubled_since):
            end(session, Cause(Reason.GUEST_PANIC, problem.message), actor=actor)
        else:
            session.update_if_changed(troubled_since=session.troubled_since or timezone.now())
        return
    except (Invalid, SecretUnreadable) as error:
        end(session, Cause(Reason.GUEST_PANIC, f"Its pod cannot be made: {error.message}"), actor=actor)
        return
    _wait_or_time_out(session, pod, progress, actor)


def _wait_or_time_out(session: Session, pod: Pod | None, progress: str, actor: str) -> None:
    """End a provisioning session if it is past its start deadline, and otherwise record its progress."""
    now = timezone.now() - snapshotting.restore_allowance(session)
    if cause := decisions.check_start_deadline(session, pod, progress, now):
        end(session, cause, actor=actor)
    else:
        session.update_if_changed(reason=progress)


def _maintain(session: Session, pod: Pod, node: Node | None, actor: str) -> None:
    """Keep a started session's route, eviction time, pause and guest in line with its pod and its node."""
    # Readiness counts only at the start: a run may stop and start what listens on a port.
    verified = pod_addresses.verify(session, replace(pod, ready=True), has_served=True)
    session.update_if_changed(**route_to(verified))
    _sync_evict_at(session, node)
    egress_lifecycle.sync_pod(session, pod)
    pausing.sync_pod(session, pod, actor)
    if session.state != State.PAUSED:
        _check_guest(session, pod, actor)


def _sync_evict_at(session: Session, node: Node | None) -> None:
    """Copy the time of its node's drain to the session, and send a preemptible one the notice, once."""
    evict_at = None
    if node:
        evict_at = node.notice_until if session.preemptible else node.deadline
    if evict_at != session.evict_at:
        with transaction.atomic():
            won = session.update_if_current(Q(evict_at=session.evict_at), evict_at=evict_at)
            if won and evict_at and session.preemptible:
                emit_event(
                    "session.drain_notice", session.pk, session.event_data() | {"state": session.state}
                )


def _check_guest(session: Session, pod: Pod, actor: str) -> None:
    """If a caller has asked for the guest, confirm its contact, or end the session if that guest is dead."""
    try:
        contact = exec_guests.start_if_requested(session, pod)
    except guests.GuestFailed as problem:
        if _is_past_status_lag(session.guest_wanted_since):
            end(session, Cause(Reason.GUEST_PANIC, problem.message), actor=actor)
        return
    if contact and contact != session.guest_contact:
        end(session, Cause(Reason.GUEST_PANIC, "Its guest died. A command may have killed it"), actor=actor)
    elif contact:
        exec_guests.record_contact(session, contact, pod, actor)


def _is_past_status_lag(failing_since: datetime | None) -> bool:
    """Return whether a failure has lasted so long that the runtime would have reported a dying pod by now."""
    return failing_since is not None and timezone.now() - failing_since > STATUS_LAG


def _save_logs_and_end(session: Session, cause: Cause, pod: Pod | None, actor: str) -> None:
    """End the session. If its command has crashed, first store the last lines of the pod's output."""
    if pod and cause.reason == Reason.GUEST_PANIC:
        session.update_if_changed(last_logs=last_log_lines(session, pod))
        if session.started and session.definition.runs_nothing:
            detail = "Its first process, an idle `sh`, was killed. A run may have done that"
            cause = Cause(cause.reason, detail)
    end(session, cause, actor=actor)
