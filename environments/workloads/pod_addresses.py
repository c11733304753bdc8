"""Guards against stale routes: pod addresses are reused, so one could lead into another tenant's pod."""

from django.utils import timezone
from msgspec.structs import replace

from environments.runtime import current
from environments.runtime.pod import Pod
from environments.workloads import kinds
from environments.workloads.models import Workload, route_to


def verify(workload: Workload, pod: Pod | None, *, has_served: bool) -> Pod | None:
    """Return the pod. If its address is new to the workload, first remove other workloads' routes to it.

    With `has_served`, a pod whose new address another pod also reports is returned as not ready.
    """
    if (
        pod
        and pod.ip
        and not pod.ended_or_terminating
        and (pod.ip, pod.ports) != (workload.pod_ip, workload.pod_ports)
    ):
        clear_stale_routes(pod)
        if has_served and _is_contested(pod):
            return replace(pod, ready=False, reason="AddressConflict", message="another pod reports its IP")
    return pod


def clear_stale_routes(pod: Pod) -> None:
    """Remove other workloads' routes to the pod's address, and make them due: their pods must be gone."""
    for kind in kinds.registry.values():
        routed = kind.rows.model._default_manager.filter(kind.routed, pod_ip=pod.ip)
        for other in routed.exclude(pk=pod.ref.owner.id).only("state", "generation", "pod_ip", "pod_ports"):
            if pod.has_address(other.pod_ip, other.pod_ports):
                other.update_if_current(**route_to(None), due_at=timezone.now())


def _is_contested(pod: Pod) -> bool:
    """Return whether another live pod reports this pod's address. Only their nodes know which is right."""
    neighbours = current.workloads().list(ip=pod.ip)
    return any(
        each.uid != pod.uid and not each.ended_or_terminating and each.has_address(pod.ip, pod.ports)
        for each in neighbours
    )
