"""Reads what is, compares it with what should be, and writes the difference."""

from collections.abc import Sequence
from datetime import timedelta

from django.conf import settings
from django.utils import timezone

from environments.catalog.models import Template
from environments.controller import pod_actions
from environments.kinds.challenges import clock, decisions
from environments.kinds.challenges.decisions import Step
from environments.kinds.challenges.models import Instance, instances
from environments.kinds.challenges.pods import instance_spec
from environments.nodes.models import draining
from environments.runtime import current
from environments.runtime.pod import Pod
from environments.runtime.workloads import RuntimeUnavailable
from environments.snapshots import lifecycle as snapshots
from environments.workloads import pod_addresses
from kimo.core.crypto import Unreadable
from kimo.core.errors import Invalid
from kimo.core.scheduling import deadlines
from projects.models import project_admits

TEMPLATE_DEADLINE = timedelta(hours=1)
KEPT_LINES = 200
KEPT_CHARACTERS = 2**15
State = Instance.State


def reconcile(instance_id: str, actor: str) -> None:
    instance = instances().filter(pk=instance_id).first()
    if instance is None:
        pod_actions.delete_orphans(Instance.kind, instance_id)
        return
    due_at = instance.due_at
    apply_project_policy(instance, actor)
    pods = pod_actions.list_and_label(instance.owner)
    if instance.needs_pod:
        _tend(instance, pods, actor)
        clock.catch_up(instance, actor)
    if instance.live:
        # What was just written may rest on pods that had already changed, so it earns one more look.
        is_settled = bool(instance.pod_ip) and not instance.crashing_since and instance.due_at == due_at
        is_settled &= len(pods) == 1
    else:
        is_settled = pod_actions.undeploy(instance.ref, pods)
    deadlines.reschedule(instance, is_settled=is_settled)


def apply_project_policy(instance: Instance, actor: str) -> None:
    """Take the arrows that follow from its project, its template and the time."""
    if instance.live and (halt := instance.project.halt):
        instance.transition_to(Instance.fail, ~project_admits(), reason=halt, actor=actor)
    elif instance.state in Instance.transitional_states and instance.project.closed:
        instance.transition_to(Instance.fail, reason="Its project closed before it had started", actor=actor)
    elif instance.state == State.PENDING:
        follow_template(instance, actor)
    else:
        clock.catch_up(instance, actor)


def follow_template(instance: Instance, actor: str) -> None:
    template = instance.template
    if template.state == Template.State.FAILED:
        instance.transition_to(Instance.fail, reason=f"Its template failed. {template.reason}", actor=actor)
    elif template.state != Template.State.BUILDING:
        instance.transition_to(Instance.create, reason="Its template is ready", actor=actor)
    elif timezone.now() - instance.created_at > TEMPLATE_DEADLINE:
        instance.transition_to(Instance.fail, reason="Its template was not built in time", actor=actor)


def _tend(instance: Instance, pods: Sequence[Pod], actor: str) -> None:
    pod_actions.delete_dead(pods)
    snapshots.serve(pods)
    candidates = [pod for pod in pods if pod.ref == instance.ref and not pod.gone]
    pod = max(candidates, key=lambda pod: pod.serving, default=None)
    if pod and (node := draining(pod.node)) and node.is_past_deadline:
        instance.transition_to(
            Instance.fail, reason=f"Its node, {node}, was drained for maintenance", actor=actor
        )
        return
    cause = pod.explain() if pod else _without_pod(instance, pods)
    lacks_ports = instance.definition.tcp_ports and not instance.public_ports
    if pod is None or lacks_ports:
        try:
            if not instance.confirm_pod(public_ports=current.workloads().deploy(instance_spec(instance))):
                return
        except RuntimeUnavailable as refusal:  # It did list the pods, so the deadline still counts.
            pod, cause = None, f"The runtime does not take the pod yet: {refusal.message}"
        except (Invalid, Unreadable) as refusal:
            instance.transition_to(
                Instance.fail, reason=f"The pod cannot be made: {refusal.message}", actor=actor
            )
            return
    vetted = pod_addresses.verify(instance, pod, has_served=instance.state != State.CREATING)
    _take_step(instance, vetted, vetted.explain() if vetted else cause, actor)


def _without_pod(instance: Instance, pods: Sequence[Pod]) -> str:
    if ended := next((pod for pod in pods if pod.ended and not pod.terminating_since), None):
        return ended.explain()
    if instance.restarting:
        return "It is being restarted"
    return "Its pod is being made" if instance.state == State.CREATING else "Its pod is gone"


def _take_step(instance: Instance, pod: Pod | None, cause: str, actor: str) -> None:
    now = timezone.now()
    instance.update_if_changed(crashing_since=decisions.crashing_since(instance, pod, now))
    match decisions.next_step(instance, pod, now):
        case Step.RUN:
            instance.transition_to(Instance.run, project_admits(), reason=cause, actor=actor, pod=pod)
        case Step.SICKEN:
            instance.transition_to(Instance.mark_unhealthy, reason=cause, actor=actor)
        case Step.RECOVER:
            instance.transition_to(Instance.recover, reason=cause, actor=actor, pod=pod)
        case Step.FAIL:
            instance.transition_to(Instance.fail, reason=cause, actor=actor, last_logs=_logs_to_keep(pod))
        case Step.TIME_OUT:
            reason = f"It was not ready after {settings.START_DEADLINE_S:g} s. {cause}"
            instance.transition_to(Instance.fail, reason=reason, actor=actor, last_logs=_logs_to_keep(pod))
        case Step.ROUTE:
            seen = {name: value for name, value in instance.rerouted(pod).items() if name != "due_at"}
            is_routine = instance.pod_ip and pod and pod.serving
            instance.update_if_changed(**seen, reason=instance.reason if is_routine else cause)


def _logs_to_keep(pod: Pod | None) -> str:
    return pod_actions.tail(pod, KEPT_LINES, KEPT_CHARACTERS) if pod else ""
