"""The step of an instance's reconcile that keeps track of its guest, and starts one on request.

A deployment replaces an instance's pod without a new generation, so the guest's contact names its pod.
"""

from environments.controller.guests import MADE_WITHOUT_GUEST, GuestFailed
from environments.kinds.challenges.models import Instance
from environments.runs import guest_requests
from environments.runtime.pod import Phase, Pod
from environments.workloads import resource_usage
from kimo.core.errors import Unavailable

POD_UID = "pod"
GUEST_DISK_BYTES = 64 * 2**20
GUEST_MEMORY_BYTES = 20 * 2**20


def sync_guest(instance: Instance, pod: Pod | None, actor: str) -> None:
    """Forget a guest that has ended, and start one if it is requested. If that fails, end the waiting runs.

    `pod` is the instance's current pod, if it has one. It must have been listed after the row was read.
    """
    if instance.guest_contact and (cause := _explain_lost_guest(instance, pod)):
        guest_requests.record_loss(instance, cause, actor)
    if not (instance.guest_wanted_since and instance.is_up):
        return
    try:
        _start_guest(instance, pod, actor)
    except GuestFailed as error:
        guest_requests.record_failure(instance, error.message, actor)


def _explain_lost_guest(instance: Instance, pod: Pod | None) -> str:
    """Return why the instance's guest is known to have ended, or "" if it may still run."""
    if pod is None or pod.uid != instance.guest_contact.get(POD_UID):
        return "Its instance lost its pod"
    return "" if _can_exec(pod) else f"Its instance's container has ended. {pod.describe_status()}"


def _start_guest(instance: Instance, pod: Pod | None, actor: str) -> None:
    """Take the next step in starting the requested guest. Raises GuestFailed if it cannot be started."""
    if pod and not pod.allows_debugging:
        raise GuestFailed(MADE_WITHOUT_GUEST)
    if pod and _can_exec(pod):
        if not pod.debug_containers:
            _check_room_for_guest(instance)
        if contact := guest_requests.start_if_requested(instance, pod):
            guest_requests.record_contact(instance, contact | {POD_UID: pod.uid}, pod, actor)
    elif guest_requests.is_request_overdue(instance):
        raise GuestFailed(f"The instance's command is not running. {instance.reason}")


def _check_room_for_guest(instance: Instance) -> None:
    """Raise GuestFailed if the guest would take the pod past its tier, and so cost the team its files."""
    try:
        used = resource_usage.read_latest([instance.pk]).get(instance.pk)
    except Unavailable as error:
        raise GuestFailed(error.message.rstrip(".")) from None
    if not used:
        return
    limits = resource_usage.get_limits(instance)
    for name, used_bytes, limit, needed in (
        ("disk", used.disk_bytes, limits.disk_bytes, GUEST_DISK_BYTES),
        ("memory", used.memory_bytes, limits.memory_bytes, GUEST_MEMORY_BYTES),
    ):
        if used_bytes and used_bytes + needed > limit:
            raise GuestFailed(
                f"Commands need {needed // 2**20} MiB of {name}, and the instance has less free"
            )


def _can_exec(pod: Pod) -> bool:
    """Return whether the pod's main container may be running, however unhealthy it or a service is."""
    has_main_exited = pod.crash_looping and not pod.service
    return pod.phase == Phase.RUNNING and bool(pod.ip) and not has_main_exited
