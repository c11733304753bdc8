"""Addresses are reused, so a route that is out of date could lead into another tenant's pod."""

from django.utils import timezone
from msgspec.structs import replace

from environments.runtime import current
from environments.runtime.pod import Pod
from environments.workloads import kinds
from environments.workloads.models import Workload, route_to


def verify(workload: Workload, pod: Pod | None, *, has_served: bool) -> Pod | None:
    """The workload's pod, which counts as unready if its address may be another's."""
    if pod and pod.ip and not pod.gone and (pod.ip, pod.ports) != (workload.pod_ip, workload.pod_ports):
        take_address(pod)
        if has_served and _is_contested(pod):
            return replace(pod, ready=False, reason="AddressConflict", message="another pod reports its IP")
    return pod


def take_address(pod: Pod) -> None:
    """Another workload that is routed to this address has lost its pod unnoticed."""
    for kind in kinds.registry.values():
        others = kind.rows.model._default_manager.filter(kind.routed, pod_ip=pod.ip).exclude(
            pk=pod.ref.owner.id
        )
        for other in others.only("state", "generation", "pod_ip", "pod_ports"):
            if pod.holds(other.pod_ip, other.pod_ports):
                other.update_if_current(**route_to(None), due_at=timezone.now())


def _is_contested(pod: Pod) -> bool:
    """One of two such reports is stale, and only their nodes know which."""
    neighbours = current.workloads().list(ip=pod.ip)
    return any(each.uid != pod.uid and not each.gone and each.holds(pod.ip, pod.ports) for each in neighbours)
