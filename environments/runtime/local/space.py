"""Keeps each pod within its disk, and all pods out of the reserve, by measuring. It needs no quota."""

import asyncio
import time
from collections.abc import Collection
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from weakref import WeakKeyDictionary

from environments.runtime.local import disks, unlinked
from environments.runtime.local.engine import Engine
from environments.runtime.local.excess import Excess
from environments.runtime.local.pod import LocalPod
from environments.runtime.local.process import Process
from environments.runtime.spec import FILE_SERVER, MAIN
from kimo.core.storage.disk import Disk

MEASURE_S, LONGEST_PAUSE_S = 3, 10
# The free space is read often enough that a writer this fast gets no further than the reserve's edge.
FASTEST_BYTES_PER_S = 4 * 2**30
SHORTEST_POLL_S, LONGEST_POLL_S = 0.005, 0.2
MEASURE_AFTER_BYTES = 256 * 2**20
# A folder that is past its limit when a pod starts may grow this much, so that its owner can clean it up.
SLACK_BYTES = 16 * 2**20
COLLECT_S = 3600
KEPT_UNUSED_S, KEPT_UNUSED_WHEN_LOW_S = 7 * 86400, 600


@dataclass
class Usage:
    """What a pod has on disk, in bytes."""

    first: dict[Path, int] = field(default_factory=dict)
    """Of each lasting folder, when it was first measured."""
    total: int = 0
    accepted: int = 0
    """The total when the disk last had room, or when another pod was stopped for it."""


class SpaceMonitor:
    def __init__(self, pods: Collection[LocalPod], disk: Disk, engine: Engine) -> None:
        self._pods, self._disk, self._engine = pods, disk, engine
        self._usage = WeakKeyDictionary[LocalPod, Usage]()
        self._free_when_checked = disk.free_bytes()
        self.excess = Excess()

    async def enforce_limits(self) -> None:
        """Measure every few seconds, and sooner after much has been written, for ever."""
        while True:
            began, free = time.monotonic(), self._disk.free_bytes()
            await self._measure()
            # Counting many files must not take a whole core.
            took_s = (ended := time.monotonic()) - began
            earliest = ended + min(2 * took_s, LONGEST_PAUSE_S)
            due = ended + min(MEASURE_S + 20 * took_s, LONGEST_PAUSE_S)
            while (now := time.monotonic()) < earliest or (
                now < due and free - self._disk.free_bytes() < MEASURE_AFTER_BYTES
            ):
                await asyncio.sleep(LONGEST_POLL_S)
                if any(pod not in self._usage for pod in self._running()):
                    await self._measure([pod for pod in self._running() if pod not in self._usage])

    async def enforce_reserve(self) -> None:
        """Whenever a further part of the reserve is used, hold all pods still and look for the writer."""
        while True:
            free, reserve = self._disk.free_bytes(), self._disk.reserve_bytes
            self._free_when_checked = max(self._free_when_checked, free)
            if free < reserve and self._free_when_checked - free > self._allowance(free):
                with ExitStack() as holds:
                    for pod in self._running():
                        holds.enter_context(pod.held())
                    await self._measure()
                    self._free_when_checked = self._disk.free_bytes()
            pause_s = (free - reserve) / FASTEST_BYTES_PER_S if self._running() else LONGEST_POLL_S / 4
            await asyncio.sleep(min(max(pause_s, SHORTEST_POLL_S), LONGEST_POLL_S))

    async def collect_images(self) -> None:
        """Remove unused images each hour, and much sooner on a disk that is filling up, for ever."""
        due = 0.0
        while True:
            is_low = self._disk.free_bytes() < 2 * self._disk.reserve_bytes
            if is_low or time.monotonic() > due:
                await self._engine.collect_images(KEPT_UNUSED_WHEN_LOW_S if is_low else KEPT_UNUSED_S)
                due = time.monotonic() + COLLECT_S
            await asyncio.sleep(10)

    def _running(self) -> list[LocalPod]:
        return [pod for pod in self._pods if any(each.container for each in pod.all_processes)]

    def _allowance(self, free: int) -> int:
        """Return how much one pod may add while the reserve is in use."""
        return self._disk.reserve_bytes // 16 if free >= self._disk.reserve_bytes // 2 else 2**20

    async def _measure(self, only: list[LocalPod] | None = None) -> None:
        if not (pods := only or self._running()):
            return
        folders = {folder for pod in pods for folder in (pod.folder, *pod.lasting_folders)}
        sizes, extras = await asyncio.to_thread(
            lambda: (
                disks.used_bytes(folders),
                [sum(map(_unlinked_bytes, pod.all_processes)) for pod in pods],
            )
        )
        for pod, extra in zip(pods, extras, strict=True):
            self._check_limits(pod, sizes.get(pod.folder, 0) + extra, sizes)
        free, usages = self._disk.free_bytes(), {pod: self._usage[pod] for pod in pods}
        growth, writer = max(
            ((usage.total - usage.accepted, pod) for pod, usage in usages.items()), key=lambda pair: pair[0]
        )
        is_low = free < self._disk.reserve_bytes
        if is_low and growth > self._allowance(free):
            writer.evict("It kept writing when the disk of KIMO_HOME was nearly full")
        elif is_low:
            return
        for usage in usages.values():
            usage.accepted = usage.total

    def _check_limits(self, pod: LocalPod, own_bytes: int, sizes: dict[Path, int]) -> None:
        """Record the pod's usage, and evict it if that is past its tier or a volume's size."""
        lasting = {folder: sizes.get(folder, 0) for folder in pod.lasting_folders}
        if pod not in self._usage:
            first = lasting | dict.fromkeys(pod.new_folders, 0)
            self._usage[pod] = Usage(first=first, accepted=sum(first.values()))
        usage = self._usage[pod]
        usage.total = own_bytes + sum(lasting.values())

        def enforce(folders: list[Path], extra: int, limit_mib: int, owner: str) -> None:
            at_first = sum(usage.first[folder] for folder in folders)
            now = sum(lasting[folder] for folder in folders)
            for folder in folders:
                self.excess.record(folder, now, is_over=now > limit_mib * 2**20)
            if extra + now > max(limit_mib * 2**20, at_first + SLACK_BYTES if folders else 0):
                pod.evict(f"It used more disk than its {owner} has, which is {limit_mib} MiB")

        # Any other helper pod only copies files that have been within a limit elsewhere.
        is_main = pod.spec.ref.role in (MAIN, FILE_SERVER)
        workspace = [folder for folder, size_mib in pod.lasting_folders.items() if is_main and not size_mib]
        enforce(workspace, own_bytes, pod.spec.limits.disk_mib, "tier")
        for folder, size_mib in pod.lasting_folders.items():
            if size_mib:
                enforce([folder], 0, size_mib, "volume")


def _unlinked_bytes(process: Process) -> int:
    """Return the disk that a container holds in files with no name. Note those in memory on it."""
    on_disk, process.unlinked_memory_bytes = unlinked.measure(process.processes())
    return on_disk
