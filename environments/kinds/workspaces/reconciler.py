"""Reads what is, compares it with what should be, and writes the difference."""

from collections.abc import Sequence

from django.db import transaction
from django.utils import timezone

from environments.controller import pod_actions
from environments.controller.guests import GuestFailed
from environments.kinds.workspaces import alignment, busy, jobs, progress, saving, timers
from environments.kinds.workspaces.decisions import Step, next_step
from environments.kinds.workspaces.models import Environment, environments
from environments.nodes.models import Node, draining, open_nodes
from environments.runs import guests
from environments.runtime.pod import Pod
from environments.runtime.workloads import Declined
from environments.snapshots import lifecycle as snapshots
from environments.workloads import pod_addresses
from environments.workloads.logs import last_log_lines
from environments.workloads.models import route_to
from kimo.core.scheduling import deadlines
from projects.models import project_admits

State = Environment.State


def reconcile(environment_id: str, actor: str) -> None:
    # The row is read before the pods, so that an active one cannot look podless for having just started.
    environment = environments().filter(pk=environment_id).first()
    if environment is None:
        pod_actions.delete_orphans(Environment.kind, environment_id)
        return
    pods = pod_actions.list_and_label(environment.owner)
    if any(pod.ref != environment.ref for pod in pods):
        # Such a pod may be newer than the row. Against a row read after it, unwanted means for good.
        earlier, environment = environment, environments().get(pk=environment_id)
        if earlier.precondition() != environment.precondition():
            reconcile(environment_id, actor)
            return
    _take_step(environment, pods, actor)
    if not _advance_update(environment, pods, actor):
        reconcile(environment_id, actor)  # The row has been read again since the pods were.
        return
    captures = saving.awaiting_capture(environment)
    jobs.record_outcome(environment, pods, actor, is_read=bool(captures))
    snapshots.serve(pods)
    try:
        is_settled = alignment.align_pods(environment, pods, captures, actor)
    except Declined as refusal:
        for snapshot in captures:
            snapshots.note_trouble(snapshot, refusal.message)
        if environment.state != State.STARTING:
            raise
        is_settled = False
        environment.update_if_changed(reason=f"The runtime does not take the pod yet: {refusal.message}")
    sample_in = busy.next_look(environment)
    is_settled &= not (environment.guest_wanted_since or environment.is_transitional)
    after = guests.next_look(environment)
    after = after if sample_in is None else sample_in if is_settled else min(after, sample_in)
    deadlines.reschedule(environment, is_settled=is_settled and sample_in is None, after=after)


def apply_project_policy(environment: Environment, actor: str) -> None:
    """Take the arrow that follows from its project."""
    if halt := environment.project.halt:
        environment.transition_to(Environment.suspend, ~project_admits(), reason=halt, actor=actor)


def _take_step(environment: Environment, pods: Sequence[Pod], actor: str) -> None:
    pod = next((pod for pod in pods if pod.ref == environment.ref), None)
    pod = pod_addresses.verify(environment, pod, has_served=environment.state == State.ACTIVE)
    pod = None if environment.is_held_for_update else pod
    if environment.state == State.ACTIVE and environment.due_at:
        timers.shorten(environment)  # A gateway may have written one with a TTL that was since lowered.
    wanted = environment.needs_pod and _is_wanted(environment)
    if wanted:
        environment.update_if_changed(busy=None)
    elif environment.state == State.ACTIVE and pod and pod.is_running and not environment.project.halt:
        wanted = busy.is_busy(environment, pod)
    drain = _drain_to_heed(pod)
    step = next_step(environment, pod, wanted=wanted, drained=bool(drain), now=timezone.now())
    cause = pod.explain() if pod else "Its pod is gone"
    match step:
        case Step.ACTIVATE:
            if not environment.recovering:
                timers.start(environment)  # Idle time counts from when the app is up.
            environment.transition_to(
                Environment.activate, project_admits(), reason=cause, actor=actor, pod=pod
            )
        case Step.FAIL:
            environment.transition_to(Environment.fail, reason=cause, actor=actor)
        case Step.STOP_AND_FAIL:
            with transaction.atomic():  # Only one that is starting can fail.
                if environment.transition_to(Environment.recover, reason=cause, actor=actor, last_logs=""):
                    environment.transition_to(Environment.fail, reason=cause, actor=actor)
        case Step.RECOVER:
            logs = last_log_lines(environment, pod)
            environment.transition_to(
                Environment.recover, project_admits(), reason=cause, actor=actor, last_logs=logs
            )
        case Step.MOVE:
            reason = f"Its node, {drain}, is being drained"
            environment.transition_to(
                Environment.recover, project_admits(), reason=reason, actor=actor, last_logs=""
            )
        case Step.REPLACE:
            kept = {"recovering": environment.recovering, "last_logs": environment.last_logs}
            environment.update_if_current(**environment.next_generation() | kept)
        case Step.SUSPEND_IDLE:
            reason = "Both timers ran out"
            if busy.is_at_ceiling(environment):
                reason += (
                    f", and it was then busy for its max_busy_s, {environment.definition.max_busy_s:g} s"
                )
            if environment.state == State.STARTING:
                reason += f" before it became ready. {cause if pod else environment.reason}"
            with transaction.atomic():  # The last look is taken with the row held: see `record_activity`.
                if environment.update_if_current(due_at=deadlines.due_soon()) and not _is_wanted(environment):
                    environment.transition_to(Environment.suspend, reason=reason, actor=actor)
        case Step.SUSPEND_HALTED:
            apply_project_policy(environment, actor)
        case Step.ROUTE if pod:
            environment.update_if_changed(**route_to(pod), reason=cause)
            _tend_guest(environment, pod, actor)
        case Step.WAIT if pod and (pod.in_trouble or not environment.last_logs):
            # A pod that replaces a crashing one has nothing to add until it crashes, too.
            environment.update_if_changed(
                reason=cause, last_logs=last_log_lines(environment, pod) or environment.last_logs
            )


def _is_wanted(environment: Environment) -> bool:
    is_updated = environment.last_update is not None and environment.last_update.is_transitional
    if is_updated or not timers.find_idle([environment.pk]):
        return True
    if is_busy := environment.state == State.ACTIVE and environment.unfinished_runs().exists():
        timers.feed_agent(environment)
    return is_busy


def _drain_to_heed(pod: Pod | None) -> Node | None:
    """With nowhere else to go, it stays for as long as it may."""
    node = draining(pod.node) if pod and pod.node and not pod.gone else None
    return node if node and (node.is_past_deadline or open_nodes().exists()) else None


def _tend_guest(environment: Environment, pod: Pod, actor: str) -> None:
    try:
        if contact := guests.answer_want(environment, pod):
            guests.adopt(environment, contact, pod, actor)
    except GuestFailed as problem:
        guests.give_up(environment, problem.message, actor)


def _advance_update(environment: Environment, pods: Sequence[Pod], actor: str) -> bool:
    """Take its update's next step. Returns whether the row is still the one that the pods go with."""
    before = environment.precondition()
    progress.advance(environment, pods, actor)
    return environment.precondition() == before
