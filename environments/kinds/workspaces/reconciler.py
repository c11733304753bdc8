"""Compares an environment's row with its pods, and changes both until they agree."""

from collections.abc import Sequence
from functools import partial

from django.db import transaction
from django.utils import timezone

from environments.catalog import image_volumes
from environments.controller import pod_actions
from environments.controller.guests import GuestFailed
from environments.kinds.workspaces import busy, jobs, pod_sync, snapshotting, timers, update_reconciler
from environments.kinds.workspaces.decisions import (
    EnvironmentStep,
    never_ready_limit,
    next_problem,
    next_step,
)
from environments.kinds.workspaces.models import Environment, environments
from environments.nodes.models import Node, find_draining, open_nodes
from environments.runs import guest_requests
from environments.runtime.pod import Pod
from environments.runtime.workloads import NeedsOperator
from environments.snapshots import lifecycle as snapshots
from environments.workloads import pod_addresses
from environments.workloads.logs import last_log_lines
from environments.workloads.models import route_to
from kimo.core.scheduling import deadlines
from projects.models import project_is_not_halted

State = Environment.State


def reconcile(environment_id: str, actor: str) -> None:
    """Take the next step of the environment and of its update, sync its pods, and set when it is next due."""
    # Read the row before the pods, or an environment that has just become active could seem to have no pod.
    environment = environments().filter(pk=environment_id).first()
    if environment is None:
        pod_actions.delete_orphans(Environment.kind, environment_id)
        return
    pods = pod_actions.list_and_label(environment.owner)
    if any(pod.ref != environment.ref for pod in pods):
        # Such a pod may be newer than the row. Only a row read after the pod can show that it is obsolete.
        earlier, environment = environment, environments().get(pk=environment_id)
        if earlier.precondition() != environment.precondition():
            reconcile(environment_id, actor)
            return
    _take_step(environment, pods, actor)
    precondition = environment.precondition()
    update_reconciler.advance(environment, pods, actor)
    if environment.precondition() != precondition:
        reconcile(environment_id, actor)  # The row is now newer than the list of pods.
        return
    captures = snapshotting.awaiting_capture(environment)
    jobs.record_outcome(environment, pods, actor, has_capture=bool(captures))
    snapshots.enqueue_restores(pods)
    try:
        is_settled = pod_sync.sync_pods(environment, pods, captures, actor)
    except NeedsOperator as error:
        for snapshot in captures:
            snapshots.record_helper_problem(snapshot, error.message)
        if environment.state != State.STARTING:
            raise
        is_settled = False
        environment.update_if_changed(reason=f"The runtime does not take the pod yet: {error.message}")
    sample_in = busy.time_to_next_sample(environment)
    is_settled &= not (environment.guest_wanted_since or environment.is_transitional)
    after = guest_requests.requeue_delay(environment)
    if sample_in is not None:
        after = sample_in if is_settled else min(after, sample_in)
    deadlines.reschedule(environment, is_settled=is_settled and sample_in is None, after=after)


def apply_project_policy(environment: Environment, actor: str) -> None:
    """Suspend the environment if its project is disabled or at a spend cap."""
    if halt := environment.project.halt_reason:
        environment.transition_to(Environment.suspend, ~project_is_not_halted(), reason=halt, actor=actor)


def _take_step(environment: Environment, pods: Sequence[Pod], actor: str) -> None:
    """Decide the environment's next step from its pod, timers and node, and write that step to the row."""
    pod = pod_actions.find(pods, environment.ref)
    pod = pod_addresses.verify(environment, pod, has_served=environment.state == State.ACTIVE)
    pod = None if environment.is_blocked_by_update else pod
    if environment.state == State.ACTIVE and environment.due_at:
        timers.shorten(environment)  # A gateway may have set a timer with a TTL that was since lowered.
    in_use = environment.needs_pod and _is_in_use(environment)
    if in_use:
        environment.update_if_changed(busy=None)
    elif environment.state == State.ACTIVE and pod and pod.is_running and not environment.project.halt_reason:
        in_use = busy.is_busy(environment, pod)
    if pod and pod.unknown_volumes:
        image_volumes.record_found(environment.started_template, pod.unknown_volumes)
    node = _node_to_leave(pod)
    step = next_step(environment, pod, in_use=in_use, must_move=bool(node), now=timezone.now())
    environment.update_if_changed(problem=next_problem(environment, pod, step))
    cause = pod.describe_status() if pod else "Its pod is gone"
    transition_to = partial(environment.transition_to, actor=actor)
    match step:
        case EnvironmentStep.ACTIVATE:
            if not environment.recovering:
                timers.start(environment)  # Idle time counts from when the app is up.
            transition_to(Environment.activate, project_is_not_halted(), reason=cause, pod=pod)
        case EnvironmentStep.FAIL:
            transition_to(Environment.fail, reason=cause)
        case EnvironmentStep.STOP_AND_FAIL:
            environment.stop_and_fail(cause, actor)
        case EnvironmentStep.GIVE_UP:
            reason = f"It did not become ready in {never_ready_limit().total_seconds():g} s. {cause}"
            transition_to(
                Environment.fail,
                reason=reason,
                last_logs=last_log_lines(environment, pod) or environment.last_logs,
            )
        case EnvironmentStep.RECOVER:
            logs = last_log_lines(environment, pod)
            transition_to(Environment.recover, project_is_not_halted(), reason=cause, last_logs=logs)
        case EnvironmentStep.MOVE:
            reason = f"Its node, {node}, is being drained"
            transition_to(Environment.recover, project_is_not_halted(), reason=reason, last_logs="")
        case EnvironmentStep.REPLACE:
            kept = {"recovering": environment.recovering, "last_logs": environment.last_logs}
            environment.update_if_current(**environment.next_generation() | kept)
        case EnvironmentStep.SUSPEND_IDLE:
            _suspend_if_idle(environment, cause if pod else environment.reason, actor)
        case EnvironmentStep.SUSPEND_HALTED:
            apply_project_policy(environment, actor)
        case EnvironmentStep.ROUTE if pod:
            environment.update_if_changed(**route_to(pod), reason=cause)
            _start_guest_if_requested(environment, pod, actor)
        case EnvironmentStep.WAIT if pod and (pod.has_problem or not environment.last_logs):
            # The reason and logs of a crashed pod stay until its replacement has a problem too.
            logs = last_log_lines(environment, pod) or environment.last_logs
            environment.update_if_changed(reason=cause, last_logs=logs)


def _suspend_if_idle(environment: Environment, pod_status: str, actor: str) -> None:
    """Suspend the environment, unless a last check with its row locked finds it in use again."""
    reason = "Both timers ran out"
    if busy.is_past_max_busy(environment):
        reason += f", and it was then busy for its max_busy_s, {environment.definition.max_busy_s:g} s"
    if environment.state == State.STARTING:
        reason += f" before it became ready. {pod_status}"
    with transaction.atomic():  # The update takes the row lock that `timers.record_activity` waits for.
        if environment.update_and_mark_due() and not _is_in_use(environment):
            environment.transition_to(Environment.suspend, reason=reason, actor=actor)


def _is_in_use(environment: Environment) -> bool:
    """Return whether an update, a timer or a run keeps the environment awake. A run extends its timer."""
    is_updating = environment.last_update is not None and environment.last_update.is_transitional
    if is_updating or not timers.find_idle([environment.pk]):
        return True
    if has_runs := environment.state == State.ACTIVE and environment.unfinished_runs().exists():
        timers.extend_agent(environment)
    return has_runs


def _node_to_leave(pod: Pod | None) -> Node | None:
    """Return the pod's node if it is draining, and another node is open or the deadline has passed."""
    node = find_draining(pod.node) if pod and pod.node and not pod.ended_or_terminating else None
    return node if node and (node.is_past_deadline or open_nodes().exists()) else None


def _start_guest_if_requested(environment: Environment, pod: Pod, actor: str) -> None:
    """Start the pod's guest if a caller waits for it. If it cannot start, end the unfinished runs."""
    try:
        if contact := guest_requests.start_if_requested(environment, pod):
            guest_requests.record_contact(environment, contact, pod, actor)
    except GuestFailed as error:
        guest_requests.record_failure(environment, error.message, actor)
