"""Kills the largest command just before the kernel would kill the whole container for lack of memory.

With cgroup v2, a kubelet sets `memory.oom.group`, and nothing inside a container can turn that off. The guard
polls, so an allocation can outrun it. The kernel then ends the container, as it would with no guard.
"""

import os
import time
from contextlib import suppress

from . import procfs
from .server import start_thread

CGROUP = "/sys/fs/cgroup"
MIB = 2**20
# The guard sleeps no longer than the free memory would last at this rate of allocation.
MAX_BYTES_PER_S = 4096 * MIB
MIN_SLEEP_S, MAX_SLEEP_S = 0.002, 1
RECLAIMABLE = (b"active_file", b"inactive_file", b"slab_reclaimable")


def start_if_needed() -> None:
    """Start the guard on a thread, if the kernel would kill all of this container's processes together."""
    with suppress(OSError, ValueError):  # There is no such cgroup, or it has no limit.
        if int(_read("memory.oom.group")):
            start_thread(_watch, int(_read("memory.max")))


def margin_bytes(limit: int) -> int:
    """Return how close to the limit the container's memory may come before a command is killed."""
    return min(max(limit // 16, 32 * MIB), limit // 8, 512 * MIB)


def check(limit: int) -> int:
    """Kill the largest command if memory is short, and return the bytes that are free beyond the margin."""
    margin = margin_bytes(limit)
    stats = dict(line.split() for line in _read("memory.stat").splitlines())
    used = int(_read("memory.current")) - sum(int(stats.get(name, 0)) for name in RECLAIMABLE)
    if limit - used < margin:
        sizes = procfs.measure_commands()
        # If the template's own command holds nearly all of it, killing a small command would not help.
        if sum(sizes.values()) > margin:
            procfs.kill_for_memory(max(sizes, key=sizes.__getitem__))
    return limit - used - margin


def _watch(limit: int) -> None:
    """Check the container's memory for ever, more often the less of it is free."""
    while True:
        free = 0
        with suppress(OSError):  # The workload has used up descriptors, for now.
            free = check(limit)
        time.sleep(min(max(free / MAX_BYTES_PER_S, MIN_SLEEP_S), MAX_SLEEP_S))


def _read(name: str) -> bytes:
    with open(os.path.join(CGROUP, name), "rb", buffering=0) as file:
        return file.read(2**16)
