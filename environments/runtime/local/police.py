"""Limits that need no cgroup: the node looks, and ends what is past them."""

import asyncio
import time
from collections.abc import Collection

from environments.runtime.local import disks, trees
from environments.runtime.local.pod import LocalPod

MEMORY_CHECK_S = 0.5
DISK_CHECK_S = 3


async def watch_memory(pods: Collection[LocalPod]) -> None:
    while True:
        await asyncio.sleep(MEMORY_CHECK_S)
        if running := {each.pid: each for pod in pods for each in pod.processes if each.pid}:
            limits = {pid: each.spec.limits.memory_mib for pid, each in running.items()}
            for pid in await asyncio.to_thread(trees.over_limit, limits):
                if running[pid].pid == pid:
                    running[pid].kill_for_memory()


async def watch_disks(pods: Collection[LocalPod]) -> None:
    took_s = 0.0
    while True:
        await asyncio.sleep(DISK_CHECK_S + 20 * took_s)  # Counting many files must not take a whole core.
        began = time.monotonic()
        if scratch := {
            pod.folder: pod for pod in pods if pod.spec.scratch is not None and not pod.status.gone
        }:
            for folder, mib in (await asyncio.to_thread(disks.used_mib, scratch)).items():
                if mib > scratch[folder].spec.limits.disk_mib:
                    scratch[folder].evict_for_disk()
        took_s = time.monotonic() - began
