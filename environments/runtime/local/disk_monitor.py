"""Keeps each pod within its disk limit, and all pods out of the disk's reserve. It needs no quota."""

import asyncio
import time
from collections.abc import Collection
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from weakref import WeakKeyDictionary

from environments.runtime.local import disks, unlinked
from environments.runtime.local.engine import Engine
from environments.runtime.local.overage import OverageTracker
from environments.runtime.local.pod import LocalPod
from environments.runtime.local.supervisor import ContainerSupervisor
from environments.runtime.spec import FILE_SERVER, MAIN
from kimo.core.storage.disk import Disk

MEASURE_S, MAX_PAUSE_S = 3, 10
# The free space is read often enough that a writer this fast gets no further than the reserve's edge.
MAX_WRITE_BYTES_PER_S = 4 * 2**30
MIN_POLL_S, MAX_POLL_S = 0.005, 0.2
MEASURE_AFTER_BYTES = 256 * 2**20
# A folder that is past its limit when a pod starts may grow this much, so that its owner can clean it up.
SLACK_BYTES = 16 * 2**20
COLLECT_S = 3600
KEEP_UNUSED_S, KEEP_UNUSED_WHEN_LOW_S = 7 * 86400, 600


@dataclass
class PodDiskUsage:
    """What a pod has on disk, in bytes."""

    first: dict[Path, int] = field(default_factory=dict)
    """The size of each persistent folder when it was first measured."""
    total: int = 0
    counted_for_tier: int = 0
    """The part of the total that is not on volumes."""
    baseline: int = 0
    """The total when the disk last had room, or when a pod was last evicted to make room."""


class DiskMonitor:
    def __init__(self, pods: Collection[LocalPod], disk: Disk, engine: Engine) -> None:
        self._pods, self._disk, self._engine = pods, disk, engine
        self._usage = WeakKeyDictionary[LocalPod, PodDiskUsage]()
        self._free_when_checked = disk.free_bytes()
        self._latest_sizes: dict[Path, int] = {}
        self.overage = OverageTracker()

    async def enforce_limits(self) -> None:
        """Measure pods every few seconds, or sooner after big writes, and evict those past a limit."""
        while True:
            began, free = time.monotonic(), self._disk.free_bytes()
            await self._measure()
            # Counting many files must not take a whole core.
            took_s = (ended := time.monotonic()) - began
            earliest = ended + min(2 * took_s, MAX_PAUSE_S)
            due = ended + min(MEASURE_S + 20 * took_s, MAX_PAUSE_S)
            while (now := time.monotonic()) < earliest or (
                now < due and free - self._disk.free_bytes() < MEASURE_AFTER_BYTES
            ):
                await asyncio.sleep(MAX_POLL_S)
                if new := [pod for pod in self._running_pods() if pod not in self._usage]:
                    await self._measure(new)

    async def enforce_reserve(self) -> None:
        """Whenever more of the disk's reserve is used, pause all pods and evict the one that writes."""
        while True:
            free, reserve = self._disk.free_bytes(), self._disk.reserve_bytes
            self._free_when_checked = max(self._free_when_checked, free)
            if free < reserve and self._free_when_checked - free > self._allowance(free):
                with ExitStack() as pauses:
                    for pod in self._running_pods():
                        pauses.enter_context(pod.paused())
                    await self._measure()
                    self._free_when_checked = self._disk.free_bytes()
            pause_s = (free - reserve) / MAX_WRITE_BYTES_PER_S if self._running_pods() else MAX_POLL_S / 4
            await asyncio.sleep(min(max(pause_s, MIN_POLL_S), MAX_POLL_S))

    async def collect_images(self) -> None:
        """Remove unused images each hour, and much sooner on a disk that is filling up, for ever."""
        due = 0.0
        while True:
            is_low = self._disk.free_bytes() < 2 * self._disk.reserve_bytes
            if is_low or time.monotonic() > due:
                await self._engine.collect_images(KEEP_UNUSED_WHEN_LOW_S if is_low else KEEP_UNUSED_S)
                due = time.monotonic() + COLLECT_S
            await asyncio.sleep(10)

    async def get_sizes(self, folders: list[Path]) -> list[int]:
        """Return the bytes that each folder takes. That of a running pod has just been measured anyway."""
        in_use = {folder for pod in self._running_pods() for folder in pod.persistent_folders}
        sizes = {folder: size for folder, size in self._latest_sizes.items() if folder in in_use}
        sizes |= await asyncio.to_thread(disks.used_bytes, set(folders) - sizes.keys())
        return [sizes.get(folder, 0) for folder in folders]

    def get_tier_bytes(self, pod: LocalPod) -> int | None:
        """Return the bytes that last counted against the pod's disk limit, or None before it is measured."""
        return usage.counted_for_tier if (usage := self._usage.get(pod)) else None

    def _running_pods(self) -> list[LocalPod]:
        return [pod for pod in self._pods if any(each.container for each in pod.all_supervisors)]

    def _allowance(self, free: int) -> int:
        """Return how many bytes one pod may add while the free space is below the reserve."""
        return self._disk.reserve_bytes // 16 if free >= self._disk.reserve_bytes // 2 else 2**20

    async def _measure(self, only: list[LocalPod] | None = None) -> None:
        """Measure running pods. Evict any past a limit, and on a low disk, one that has grown too much."""
        if not (pods := only or self._running_pods()):
            return
        sizes, extras = await asyncio.to_thread(_measure_pods, pods)
        self._latest_sizes = self._latest_sizes | sizes if only else sizes
        for pod, extra in zip(pods, extras, strict=True):
            self._check_limits(pod, sizes.get(pod.folder, 0) + extra, sizes)
        free, usages = self._disk.free_bytes(), {pod: self._usage[pod] for pod in pods}
        growth = {pod: usage.total - usage.baseline for pod, usage in usages.items()}
        writer = max(pods, key=growth.__getitem__)
        is_low = free < self._disk.reserve_bytes
        if is_low and growth[writer] > self._allowance(free):
            writer.evict("It kept writing when the disk of KIMO_HOME was nearly full")
        elif is_low:
            return
        for usage in usages.values():
            usage.baseline = usage.total

    def _check_limits(self, pod: LocalPod, own_bytes: int, sizes: dict[Path, int]) -> None:
        """Record the pod's usage, and evict it if that is past its tier or a volume's size."""
        persistent = {folder: sizes.get(folder, 0) for folder in pod.persistent_folders}
        if pod not in self._usage:
            first = persistent | dict.fromkeys(pod.new_folders, 0)
            self._usage[pod] = PodDiskUsage(first=first, baseline=sum(first.values()))
        usage = self._usage[pod]
        usage.total = own_bytes + sum(persistent.values())

        def enforce(folders: list[Path], extra: int, limit_mib: int, owner: str) -> None:
            """Evict the pod if the folders and `extra` bytes exceed both the limit and the cleanup slack."""
            initial = sum(usage.first[folder] for folder in folders)
            now = sum(persistent[folder] for folder in folders)
            for folder in folders:
                self.overage.record(folder, now, is_over=now > limit_mib * 2**20)
            if extra + now > max(limit_mib * 2**20, initial + SLACK_BYTES if folders else 0):
                pod.evict(f"It used more disk than its {owner} has, which is {limit_mib} MiB")

        # Any other helper pod only copies files that have been within a limit elsewhere.
        is_main = pod.spec.ref.role in (MAIN, FILE_SERVER)
        workspace = [folder for folder, mib in pod.persistent_folders.items() if is_main and not mib]
        usage.counted_for_tier = own_bytes + sum(persistent[folder] for folder in workspace)
        enforce(workspace, own_bytes, pod.spec.limits.disk_mib, "tier")
        for folder, size_mib in pod.persistent_folders.items():
            if size_mib:
                enforce([folder], 0, size_mib, "volume")


def _measure_pods(pods: list[LocalPod]) -> tuple[dict[Path, int], list[int]]:
    """Return the size of each folder of the pods, and each pod's bytes on disk in unlinked files."""
    sizes = disks.used_bytes({folder for pod in pods for folder in (pod.folder, *pod.persistent_folders)})
    return sizes, [sum(map(_measure_unlinked, pod.all_supervisors)) for pod in pods]


def _measure_unlinked(supervisor: ContainerSupervisor) -> int:
    """Return the disk that a container's unlinked files take, and record their memory on the supervisor."""
    on_disk, supervisor.unlinked_memory_bytes = unlinked.measure(supervisor.processes())
    return on_disk
