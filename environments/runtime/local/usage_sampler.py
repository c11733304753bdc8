"""Measures the CPU, memory and disk that the local node's pods use, for the meter."""

import time
from collections.abc import Collection
from typing import NamedTuple

from environments.runtime.local.disk_monitor import DiskMonitor
from environments.runtime.local.memory_monitor import measure_memory
from environments.runtime.local.pod import LocalPod
from environments.runtime.local.process_trees import cpu_seconds
from environments.runtime.pod import PodUsage
from environments.runtime.spec import MAIN


class CpuReading(NamedTuple):
    at: float
    """By the monotonic clock."""
    seconds: dict[int, float]
    """The CPU time of each of a pod's containers, by the id of its first process."""

    def cores_since(self, earlier: "CpuReading") -> float:
        """Return the average number of cores in use since the earlier reading of the same pod."""
        # A container's time falls if a process ends whose parent does not wait for it.
        used = sum(max(seconds - earlier.seconds.get(pid, 0), 0) for pid, seconds in self.seconds.items())
        return used / (self.at - earlier.at)


class UsageSampler:
    def __init__(self, pods: Collection[LocalPod], disk_monitor: DiskMonitor) -> None:
        self._pods, self._disk_monitor = pods, disk_monitor
        self._readings: dict[str, CpuReading] = {}

    def sample_usage(self) -> list[PodUsage]:
        """Return what each running pod of a workload uses. A pod's first sample has no CPU figure.

        It runs on a thread of the meter, so that reading /proc does not delay the node's event loop.
        """
        earlier, self._readings = self._readings, {}
        pods = [pod for pod in list(self._pods) if _is_running_workload(pod)]
        return [self._sample_pod(pod, earlier.get(pod.status.uid)) for pod in pods]

    def _sample_pod(self, pod: LocalPod, earlier: CpuReading | None) -> PodUsage:
        """Return what the pod uses, and keep its CPU time for the next sample."""
        running = [(each, container) for each in list(pod.all_supervisors) if (container := each.container)]
        seconds = {container.pid: cpu_seconds(container.processes()) for _, container in running}
        reading = self._readings[pod.status.uid] = CpuReading(time.monotonic(), seconds)
        return PodUsage(
            pod.spec.ref.owner.id,
            pod.spec.ref.generation,
            cpu=reading.cores_since(earlier) if earlier else None,
            memory_bytes=sum(measure_memory(*each) for each in running),
            disk_bytes=self._disk_monitor.get_tier_bytes(pod),
        )


def _is_running_workload(pod: LocalPod) -> bool:
    """Return whether the pod's main command runs, and it is neither a helper, a spare nor terminating."""
    ref, is_running = pod.status.ref, pod.supervisors[0].container is not None
    return is_running and ref.role == MAIN and bool(ref.owner.project) and not pod.status.terminating_since
