"""Compares an instance's row with its pods, and changes both until they agree."""

from collections.abc import Sequence
from datetime import timedelta

from django.conf import settings
from django.utils import timezone

from environments.catalog.models import Template
from environments.controller import pod_actions
from environments.kinds.challenges import deadlines, decisions, guest_sync
from environments.kinds.challenges.decisions import InstanceStep
from environments.kinds.challenges.models import Instance, instances
from environments.kinds.challenges.pods import instance_spec
from environments.nodes.models import find_draining
from environments.runs import guest_requests
from environments.runtime import current
from environments.runtime.pod import Pod
from environments.runtime.workloads import RuntimeUnavailable
from environments.snapshots import lifecycle as snapshots
from environments.workloads import pod_addresses
from kimo.core.crypto import SecretUnreadable
from kimo.core.errors import Invalid
from kimo.core.scheduling.deadlines import reschedule
from projects.models import project_is_not_halted

TEMPLATE_BUILD_TIMEOUT = timedelta(hours=1)
MAX_LOG_LINES = 200
MAX_LOG_CHARACTERS = 2**15
State = Instance.State


def reconcile(instance_id: str, actor: str) -> None:
    """Deploy, check or remove the instance's pod, apply its deadlines, and set when it is next due."""
    instance = instances().filter(pk=instance_id).first()
    if instance is None:
        pod_actions.delete_orphans(Instance.kind, instance_id)
        return
    due_at = instance.due_at
    apply_project_policy(instance, actor)
    pods = pod_actions.list_and_label(instance.owner)
    if instance.needs_pod:
        _reconcile_pod(instance, pods, actor)
        deadlines.catch_up(instance, actor)
    if instance.live:
        # A write above may have been based on stale pods. It has moved `due_at`, which earns another check.
        is_settled = bool(instance.pod_ip) and not instance.crashing_since and instance.due_at == due_at
        is_settled &= len(pods) == 1 and not instance.guest_wanted_since
    else:
        is_settled = pod_actions.undeploy(instance.ref, pods)
    reschedule(instance, is_settled=is_settled, after=guest_requests.requeue_delay(instance))


def apply_project_policy(instance: Instance, actor: str) -> None:
    """Apply the transitions that follow from the instance's project, its template's build and the time."""
    if instance.live and (halt := instance.project.halt_reason):
        instance.transition_to(Instance.fail, ~project_is_not_halted(), reason=halt, actor=actor)
    elif instance.state in Instance.transitional_states and instance.project.closed:
        _fail(instance, "Its project closed before it had started", actor)
    elif instance.state == State.PENDING:
        start_if_template_ready(instance, actor)
    else:
        deadlines.catch_up(instance, actor)


def start_if_template_ready(instance: Instance, actor: str) -> None:
    """Move a pending instance to CREATING if its template is built. Fail it if the build fails or hangs."""
    template = instance.template
    if template.state == Template.State.FAILED:
        _fail(instance, f"Its template failed. {template.reason}", actor)
    elif template.state != Template.State.BUILDING:
        instance.transition_to(Instance.create, reason="Its template is ready", actor=actor)
    elif timezone.now() - instance.created_at > TEMPLATE_BUILD_TIMEOUT:
        _fail(instance, "Its template was not built in time", actor)


def _reconcile_pod(instance: Instance, pods: Sequence[Pod], actor: str) -> None:
    """Deploy the instance's pod if it is missing, and update the instance's state and guest from the pod.

    Fails the instance if the pod cannot be created, or its node is past a drain's deadline.
    """
    pod_actions.delete_dead(pods)
    snapshots.enqueue_restores(pods)
    candidates = [pod for pod in pods if pod.ref == instance.ref and not pod.ended_or_terminating]
    pod = current_pod = max(candidates, key=lambda pod: pod.serving, default=None)
    if pod and (node := find_draining(pod.node)) and node.is_past_deadline:
        _fail(instance, f"Its node, {node}, was drained for maintenance", actor)
        return
    cause = pod.describe_status() if pod else _explain_missing_pod(instance, pods)
    lacks_ports = instance.definition.tcp_ports and not instance.public_ports
    if pod is None or lacks_ports:
        try:
            if not instance.confirm_pod(public_ports=current.workloads().deploy(instance_spec(instance))):
                return
        except RuntimeUnavailable as error:  # The pods were listed, so the start deadline still applies.
            pod, cause = None, f"The runtime does not take the pod yet: {error.message}"
        except (Invalid, SecretUnreadable) as error:
            _fail(instance, f"The pod cannot be made: {error.message}", actor)
            return
    verified = pod_addresses.verify(instance, pod, has_served=instance.state != State.CREATING)
    _take_step(instance, verified, verified.describe_status() if verified else cause, actor)
    guest_sync.sync_guest(instance, current_pod, actor)


def _explain_missing_pod(instance: Instance, pods: Sequence[Pod]) -> str:
    """Return a sentence for users on why the instance has no live pod of its current generation."""
    if ended := next((pod for pod in pods if pod.ended and not pod.terminating_since), None):
        return ended.describe_status()
    if instance.restarting:
        return "It is being restarted"
    return "Its pod is being made" if instance.state == State.CREATING else "Its pod is gone"


def _take_step(instance: Instance, pod: Pod | None, cause: str, actor: str) -> None:
    """Decide the instance's next step from its pod, and write that to the row with `cause` as the reason."""
    now = timezone.now()
    instance.update_if_changed(crashing_since=decisions.crashing_since(instance, pod, now))
    match decisions.next_step(instance, pod, now):
        case InstanceStep.RUN:
            instance.transition_to(Instance.run, project_is_not_halted(), reason=cause, actor=actor, pod=pod)
        case InstanceStep.MARK_UNHEALTHY:
            instance.transition_to(Instance.mark_unhealthy, reason=cause, actor=actor)
        case InstanceStep.RECOVER:
            instance.transition_to(Instance.recover, reason=cause, actor=actor, pod=pod)
        case InstanceStep.FAIL:
            _fail(instance, cause, actor, pod)
        case InstanceStep.TIME_OUT:
            _fail(instance, f"It was not ready after {settings.START_DEADLINE_S:g} s. {cause}", actor, pod)
        case InstanceStep.ROUTE:
            route = {name: value for name, value in instance.route_columns(pod).items() if name != "due_at"}
            is_routine = instance.pod_ip and pod and pod.serving
            instance.update_if_changed(**route, reason=instance.reason if is_routine else cause)


def _fail(instance: Instance, reason: str, actor: str, pod: Pod | None = None) -> None:
    """Fail the instance unless another writer came first, and keep the end of the log of `pod`, if given."""
    logs = pod_actions.tail(pod, MAX_LOG_LINES, MAX_LOG_CHARACTERS) if pod else ""
    instance.transition_to(Instance.fail, reason=reason, actor=actor, last_logs=logs)
