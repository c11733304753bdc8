"""A pod's entry in the kubelet's /stats/summary, measured from its processes and its folder."""

import time
from contextlib import suppress

import psutil

from environments.runtime.local.process_trees import cpu_seconds
from tests.cluster.node.container import now


class PodStats:
    def __init__(self, pod):
        self.pod, self.disk_bytes, self._earlier = pod, None, None

    def summarize(self, *, only_cpu_and_memory=False):
        """Return the entry. As a kubelet does, it omits a figure that has not been measured yet."""
        pod, memory_bytes = self.pod, 0
        running = [each for each in pod.containers.values() if each.is_alive()]
        processes = {process for each in running for process in pod.sandbox.members(each.scratch)}
        for process in processes:
            with suppress(psutil.Error):
                memory_bytes += process.memory_info().rss
        at, seconds = time.monotonic(), cpu_seconds(processes)
        cpu = {"time": now(), "usageCoreNanoSeconds": round(seconds * 1e9)}
        if self._earlier:
            cpu["usageNanoCores"] = round(max(seconds - self._earlier[1], 0) / (at - self._earlier[0]) * 1e9)
        self._earlier = at, seconds
        has_disk = self.disk_bytes is not None and not only_cpu_and_memory
        disk = {"ephemeral-storage": {"usedBytes": self.disk_bytes}} if has_disk else {}
        return {
            "podRef": {"name": pod.name, "namespace": pod.namespace, "uid": pod.uid},
            "containers": [{"name": each.name, "startTime": each.created_at} for each in running],
            "cpu": cpu,
            "memory": {"time": now(), "workingSetBytes": memory_bytes},
            **disk,
        }
