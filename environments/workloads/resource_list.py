"""The latest CPU, memory and disk figures of all running workloads."""

from dataclasses import dataclass

from environments.workloads import kinds, resource_usage
from environments.workloads.models import Workload
from environments.workloads.resource_usage import ResourceLimits, ResourceSample
from projects.access import Scope
from projects.models import Project


@dataclass(frozen=True)
class WorkloadResources:
    workload: Workload
    limits: ResourceLimits
    latest: ResourceSample | None
    """None if no meter has reported the workload's pod lately."""


def list_resources(
    scope: Scope, *, project: Project | None = None, kind: str = ""
) -> list[WorkloadResources]:
    """Return each running workload that the scope may see, newest first, with its limits and latest sample.

    `project` and `kind` narrow the list. Raises Unavailable if Redis is down.
    """
    filters = {"project": project} if project else {}
    workloads = [
        workload
        for each in kinds.registry.values()
        if kind in ("", each.name)
        for workload in scope.restrict(each.rows.filter(each.running, **filters))
    ]
    workloads.sort(key=lambda workload: workload.created_at, reverse=True)
    latest = resource_usage.read_latest([workload.pk for workload in workloads])
    return [
        WorkloadResources(each, resource_usage.get_limits(each), latest.get(each.pk)) for each in workloads
    ]
