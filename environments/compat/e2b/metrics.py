"""A sandbox's use of CPU, memory and disk, as E2B describes it."""

import math
from typing import Any

from environments.kinds.sandboxes.models import Session
from environments.workloads import resource_usage


def dump_metrics(session: Session, start: float, end: float) -> list[dict[str, Any]]:
    """Return the session's samples between two Unix times, oldest first. Kimo keeps the last hour's.

    The disk is measured less often than the rest, so a sample without that figure has the last one known.
    """
    history, disk_bytes, metrics = resource_usage.read_history(session), 0, []
    for sample in history.samples:
        disk_bytes = disk_bytes if sample.disk_bytes is None else sample.disk_bytes
        if sample.cpu is None or sample.memory_bytes is None or not start <= sample.at.timestamp() <= end:
            continue
        metrics.append(
            {
                "timestamp": sample.at,
                "timestampUnix": int(sample.at.timestamp()),
                "cpuCount": math.ceil(history.limits.cpu),
                "cpuUsedPct": round(100 * sample.cpu / math.ceil(history.limits.cpu), 2),
                "memUsed": sample.memory_bytes,
                "memTotal": history.limits.memory_bytes,
                "memCache": 0,  # The SDK requires this figure, which no meter reports.
                "diskUsed": disk_bytes,
                "diskTotal": history.limits.disk_bytes,
            }
        )
    return metrics
