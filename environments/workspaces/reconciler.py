"""Reads what is, compares it with what should be, and writes the difference."""

from collections.abc import Sequence

from django.db import transaction
from django.utils import timezone

from environments.control import pods as pod_steps
from environments.control import routes
from environments.control.guests import CannotStart
from environments.control.logs import last_words
from environments.control.models import route_to
from environments.nodes.models import Node, draining, open_nodes
from environments.runs import guests
from environments.runtime import current
from environments.runtime.pod import Pod
from environments.runtime.workloads import Declined, Rejected
from environments.snapshots import lifecycle as snapshots
from environments.workspaces import jobs, timers
from environments.workspaces.decisions import Step, next_step
from environments.workspaces.models import Environment, environments
from environments.workspaces.pods import environment_spec
from kimo.core import deadlines
from kimo.core.crypto import Unreadable
from kimo.core.errors import Invalid
from projects.models import project_admits

State = Environment.State


def reconcile(environment_id: str, actor: str) -> None:
    # The row is read before the pods, so that an active one cannot look podless for having just started.
    environment = environments().filter(pk=environment_id).first()
    if environment is None:
        pod_steps.forsake(Environment.kind, environment_id)
        return
    pods = pod_steps.read(environment.owner)
    if any(pod.ref != environment.ref for pod in pods):
        # Such a pod may be newer than the row. Against a row read after it, unwanted means for good.
        earlier, environment = environment, environments().get(pk=environment_id)
        if earlier.fence() != environment.fence():
            reconcile(environment_id, actor)
            return
    _take_step(environment, pods, actor)
    jobs.record_outcome(environment, pods, actor)
    snapshots.serve(pods)
    try:
        is_settled = _align_pods(environment, pods, actor)
    except Declined as refusal:
        if environment.state != State.STARTING:
            raise
        is_settled = False
        environment.note(reason=f"The runtime does not take the pod yet: {refusal.message}")
    is_settled &= not environment.guest_wanted_since
    deadlines.reschedule(environment, is_settled=is_settled, after=guests.next_look(environment))


def heed_facts(environment: Environment, actor: str) -> None:
    """Take the arrow that follows from its project."""
    if halt := environment.project.halt:
        environment.move(Environment.suspend, ~project_admits(), reason=halt, actor=actor)


def _take_step(environment: Environment, pods: Sequence[Pod], actor: str) -> None:
    pod = next((pod for pod in pods if pod.ref == environment.ref), None)
    pod = routes.vet(environment, pod, has_served=environment.state == State.ACTIVE)
    if environment.state == State.ACTIVE and environment.due_at:
        timers.shorten(environment)  # A gateway may have written one with a TTL that was since lowered.
    wanted = environment.needs_pod and _is_wanted(environment)
    drain = _drain_to_heed(pod)
    step = next_step(environment, pod, wanted=wanted, drained=bool(drain), now=timezone.now())
    cause = pod.explain() if pod else "Its pod is gone"
    match step:
        case Step.ACTIVATE:
            if not environment.recovering:
                timers.start(environment)  # Idle time counts from when the app is up.
            environment.move(Environment.activate, project_admits(), reason=cause, actor=actor, pod=pod)
        case Step.FAIL:
            environment.move(Environment.fail, reason=cause, actor=actor)
        case Step.STOP_AND_FAIL:
            with transaction.atomic():  # Only one that is starting can fail.
                if environment.move(Environment.recover, reason=cause, actor=actor, last_logs=""):
                    environment.move(Environment.fail, reason=cause, actor=actor)
        case Step.RECOVER:
            logs = last_words(environment, pod)
            environment.move(Environment.recover, project_admits(), reason=cause, actor=actor, last_logs=logs)
        case Step.MOVE:
            reason = f"Its node, {drain}, is being drained"
            environment.move(Environment.recover, project_admits(), reason=reason, actor=actor, last_logs="")
        case Step.REPLACE:
            kept = {"recovering": environment.recovering, "last_logs": environment.last_logs}
            environment.amend(**environment.next_generation() | kept)
        case Step.SUSPEND_IDLE:
            reason = "Both timers ran out"
            if environment.state == State.STARTING:
                reason += f" before it became ready. {cause if pod else environment.reason}"
            with transaction.atomic():  # The last look is taken with the row held: see `record_activity`.
                if environment.amend(due_at=deadlines.soon()) and not _is_wanted(environment):
                    environment.move(Environment.suspend, reason=reason, actor=actor)
        case Step.SUSPEND_HALTED:
            heed_facts(environment, actor)
        case Step.ROUTE if pod:
            environment.note(**route_to(pod), reason=cause)
            _tend_guest(environment, pod, actor)
        case Step.WAIT if pod and (pod.in_trouble or not environment.last_logs):
            # A pod that replaces a crashing one has nothing to add until it crashes, too.
            environment.note(reason=cause, last_logs=last_words(environment, pod) or environment.last_logs)


def _is_wanted(environment: Environment) -> bool:
    if not timers.lapsed([environment.pk]):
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
    except CannotStart as problem:
        guests.give_up(environment, problem.message, actor)


def _align_pods(environment: Environment, pods: Sequence[Pod], actor: str) -> bool:
    """Delete and create pods. Returns whether there is nothing left to wait for."""
    runtime, job = current.workloads(), jobs.next_job(environment, pods)
    main = environment.ref if environment.needs_pod and environment.revision else None
    unwanted = [pod for pod in pods if pod.ref not in (main, job and job.ref) or pod.terminating_since]
    for pod in unwanted:
        if job and job.ref.name == pod.ref.name:
            pod_steps.remove(pod)  # The next helper needs the same policy.
        else:
            pod_steps.dismiss(pod)
    taken = {pod.ref.name for pod in pods}
    if job and job.ref.name not in taken:
        try:
            runtime.create(job)
        except Rejected as refusal:
            jobs.record_failure(environment, job.ref, refusal.message, "", actor)
            return False
    if main and main.name not in taken and environment.state == State.STARTING:
        try:
            _create_main(environment)
        except (Invalid, Unreadable) as refusal:
            environment.move(
                Environment.fail, reason=f"The pod cannot be made: {refusal.message}", actor=actor
            )
            return False
    if not (environment.needs_pod or job or pods):
        _release_helpers(environment)
    is_waiting = environment.needs_pod and not environment.pod_ip
    return not (is_waiting or job or unwanted or jobs.has_leftovers(environment))


def _release_helpers(environment: Environment) -> None:
    if pod_steps.release_helpers(environment.pk):
        latest = environments().get(pk=environment.pk)
        if not latest.revision and (job := jobs.next_job(latest, [])):
            current.workloads().create(job)  # It has been woken meanwhile, and its seed needs those secrets.


def _create_main(environment: Environment) -> None:
    current.workloads().create(environment_spec(environment))
    latest = environments().get(pk=environment.pk)
    if latest.needs_pod and latest.generation != environment.generation:
        _create_main(latest)  # This call came late, and may have put back an old policy or old secrets.
