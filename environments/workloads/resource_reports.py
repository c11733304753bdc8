"""Adds the figures that meters report to the history of each workload's resource usage."""

from collections.abc import Collection, Iterator
from datetime import timedelta
from typing import NamedTuple

from django.conf import settings
from django.db.models import BigIntegerField, F, Value
from django.utils import timezone

from environments.meter.wire import PodFigures, ResourceReport
from environments.workloads import kinds, resource_usage
from environments.workloads.resource_usage import ResourceSample

# A node can have two meters. Keeping the samples of both would halve the time that a history covers.
MIN_INTERVAL = timedelta(seconds=4)


class RunningWorkload(NamedTuple):
    id: str
    generation: int
    workspace_bytes: int | None


def record_report(report: ResourceReport) -> None:
    """Store a sample for each reported pod that is the current one of a running workload, and ignore others.

    Raises Unavailable if Redis is down.
    """
    now, reported = timezone.now(), {(pod.owner_id, pod.generation): pod for pod in report.pods}
    ids = {pod.owner_id for pod in report.pods}
    ids -= {
        key for key, sample in resource_usage.read_latest([*ids]).items() if now - sample.at < MIN_INTERVAL
    }
    samples = {
        workload.id: ResourceSample(now, pod.cpu, pod.memory_bytes, _get_disk_bytes(pod, workload))
        for workload in _find_running(ids)
        if (pod := reported.get((workload.id, workload.generation)))
    }
    resource_usage.append_samples(samples)


def _find_running(ids: Collection[str]) -> Iterator[RunningWorkload]:
    """Yield the running workloads that have these ids, with one query for each kind among them."""
    for kind in kinds.registry.values():
        own_ids = [each for each in ids if each.startswith(f"{kind.rows.model.id_prefix}-")]
        size = F("workspace_bytes") if kind.workspaces else Value(None, BigIntegerField())
        rows = kind.rows.model._default_manager.filter(kind.running, pk__in=own_ids)
        yield from map(RunningWorkload._make, rows.values_list("pk", "generation", size))


def _get_disk_bytes(pod: PodFigures, workload: RunningWorkload) -> int | None:
    """Return the figure to set against the tier's disk, or None if it is not known.

    On Kubernetes, the pod's own files and a workspace on the shared volume may each fill the tier's disk, so
    the larger of the two counts. The local node limits and reports their sum.
    """
    if settings.RUNTIME == "local":
        return pod.disk_bytes
    return max(
        (size for size in (pod.disk_bytes, workload.workspace_bytes) if size is not None), default=None
    )
