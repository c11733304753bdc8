"""Reads what is, compares it with what should be, and writes the difference."""

from collections.abc import Sequence
from contextlib import suppress
from datetime import timedelta

from django.db import transaction
from django.utils import timezone
from msgspec.structs import replace

from environments.catalog.pods import pod_spec
from environments.control import pods as pod_steps
from environments.runtime import current
from environments.runtime.pod import Pod
from environments.runtime.spec import MAIN, PodRef, PodSpec
from environments.runtime.storage import workspace
from environments.runtime.workloads import Declined, Rejected
from environments.workspaces import jobs, timers
from environments.workspaces.decisions import Step, next_step
from environments.workspaces.models import Environment, environments, soon
from kimo.core.crypto import Unreadable
from kimo.core.errors import Invalid
from projects.models import project_is_enabled

RECHECK = timedelta(seconds=5)
State = Environment.State


def reconcile(environment_id: str, actor: str) -> None:
    # The row is read before the pods, so that an active one cannot look podless for having just started.
    environment = environments().filter(pk=environment_id).first()
    pods = current.workloads().list(environment_id)
    if environment is None:
        for pod in pods:
            pod_steps.remove(pod)
        return
    if any(pod.ref != _ref(environment) for pod in pods):
        # Such a pod may be newer than the row. Against a row read after it, unwanted means for good.
        earlier, environment = environment, environments().get(pk=environment_id)
        if earlier.fence() != environment.fence():
            reconcile(environment_id, actor)
            return
    _take_step(environment, pods, actor)
    jobs.record_outcome(environment, pods, actor)
    try:
        is_settled = _align_pods(environment, pods, actor)
    except Declined as refusal:
        if environment.state != State.STARTING:
            raise
        is_settled = False
        _note(environment, reason=f"The cluster does not take the pod yet: {refusal.message}")
    due_at = None if is_settled else timezone.now() + RECHECK
    if due_at != environment.due_at:
        # Whoever changed the deadline meanwhile has left more to do.
        Environment.objects.filter(pk=environment.pk, due_at=environment.due_at).update(due_at=due_at)


def suspend_for_disable(environment: Environment, actor: str) -> bool:
    return environment.move(
        Environment.suspend, ~project_is_enabled(), reason="Its project was disabled", actor=actor
    )


def _ref(environment: Environment) -> PodRef:
    return PodRef(environment.owner, MAIN, environment.generation)


def _take_step(environment: Environment, pods: Sequence[Pod], actor: str) -> None:
    pod = next((pod for pod in pods if pod.ref == _ref(environment)), None)
    if pod and pod.ip and not pod.gone and (pod.ip, pod.ports) != (environment.pod_ip, environment.pod_ports):
        _take_address(pod)
        if environment.state == State.ACTIVE and _is_contested(pod):
            pod = replace(pod, ready=False, reason="AddressConflict", message="another pod reports its IP")
    if environment.state == State.ACTIVE and environment.due_at:
        timers.shorten(environment)  # A gateway may have written one with a TTL that was since lowered.
    wanted = environment.running and not timers.lapsed([environment.pk])
    step = next_step(environment, pod, wanted=wanted, now=timezone.now())
    cause = pod.explain() if pod else "Its pod is gone"
    match step:
        case Step.ACTIVATE:
            if not environment.recovering:
                timers.start(environment)  # Idle time counts from when the app is up.
            environment.move(Environment.activate, project_is_enabled(), reason=cause, actor=actor, pod=pod)
        case Step.FAIL:
            environment.move(Environment.fail, reason=cause, actor=actor)
        case Step.RECOVER:
            logs = _last_words(environment, pod)
            environment.move(
                Environment.recover, project_is_enabled(), reason=cause, actor=actor, last_logs=logs
            )
        case Step.REPLACE:
            kept = {"recovering": environment.recovering, "last_logs": environment.last_logs}
            environment.amend(**environment.next_generation() | kept)
        case Step.SUSPEND_IDLE:
            reason = "Both timers ran out"
            if environment.state == State.STARTING:
                reason += f" before it became ready. {cause if pod else environment.reason}"
            with transaction.atomic():  # The last look is taken with the row held: see `record_activity`.
                if environment.amend(due_at=soon()) and timers.lapsed([environment.pk]):
                    environment.move(Environment.suspend, reason=reason, actor=actor)
        case Step.SUSPEND_DISABLED:
            suspend_for_disable(environment, actor)
        case Step.ROUTE if pod:
            ip, ports = (pod.ip, pod.ports) if pod.serving else ("", {})
            _note(environment, pod_ip=ip, pod_ports=ports, reason=cause)
        case Step.WAIT if pod and (pod.in_trouble or not environment.last_logs):
            # A pod that replaces a crashing one has nothing to add until it crashes, too.
            _note(environment, reason=cause, last_logs=_last_words(environment, pod) or environment.last_logs)


def _note(environment: Environment, **columns: object) -> None:
    if any(getattr(environment, name) != value for name, value in columns.items()):
        environment.amend(**columns, due_at=soon())


@transaction.atomic
def _take_address(pod: Pod) -> None:
    """Another environment that is routed to this address has lost its pod unnoticed."""
    others = Environment.objects.filter(state=State.ACTIVE, pod_ip=pod.ip).exclude(pk=pod.ref.owner.id)
    for other in others.only("state", "generation", "pod_ip", "pod_ports"):
        if pod.holds(other.pod_ip, other.pod_ports):
            other.amend(pod_ip="", pod_ports={}, due_at=timezone.now())


def _is_contested(pod: Pod) -> bool:
    """One of two such reports is stale, and only their nodes know which."""
    neighbours = current.workloads().list(ip=pod.ip)
    return any(each.uid != pod.uid and not each.gone and each.holds(pod.ip, pod.ports) for each in neighbours)


def _last_words(environment: Environment, pod: Pod | None) -> str:
    with suppress(Unreadable):
        return pod_steps.last_words(pod, (environment.secret_env or {}).values()) if pod else ""
    return ""


def _align_pods(environment: Environment, pods: Sequence[Pod], actor: str) -> bool:
    """Delete and create pods. Returns whether there is nothing left to wait for."""
    runtime, job = current.workloads(), jobs.next_job(environment, pods)
    main = _ref(environment) if environment.running and environment.revision else None
    unwanted = [pod for pod in pods if pod.ref not in (main, job and job.ref) or pod.terminating_since]
    for pod in unwanted:
        if pod.ref.role != MAIN and not (job and job.ref.name == pod.ref.name):
            runtime.release(pod.ref)
        pod_steps.remove(pod)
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
    is_waiting = environment.running and not environment.pod_ip
    return not (is_waiting or job or unwanted or jobs.has_leftovers(environment))


def _create_main(environment: Environment) -> None:
    current.workloads().create(_spec(environment))
    latest = environments().get(pk=environment.pk)
    if latest.running and latest.generation != environment.generation:
        _create_main(latest)  # This call came late, and may have put back an old policy or old secrets.


def _spec(environment: Environment) -> PodSpec:
    mount = workspace(environment.pk, environment.revision)
    return pod_spec(
        environment.started_template, _ref(environment), mount, environment.env, environment.secret_env
    )
