"""Keeps each container within its memory and its number of processes, by measuring. It needs no cgroup."""

import asyncio
import os
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from environments.runtime.local import process_trees
from environments.runtime.local.engine import MAX_PROCESSES, RunningContainer
from environments.runtime.local.pod import LocalPod
from environments.runtime.local.supervisor import ContainerSupervisor
from kimo.core.storage.disk import BYTES_PER_FILE

POLL_S = 0.5
HAS_PROC = Path("/proc/self/status").exists()


class MemoryUsage(NamedTuple):
    is_over: bool
    victims: list[psutil.Process]
    """The processes to kill to get within the limit. Empty if only killing the whole container would do."""
    threads: int


async def enforce_limits(pods: Collection[LocalPod]) -> None:
    """Poll for ever: kill processes of containers past their memory, and evict pods with too many threads."""
    while True:
        await asyncio.sleep(POLL_S)
        running = [
            (pod, each, each.container) for pod in pods for each in pod.all_supervisors if each.container
        ]
        if not running:
            continue
        usages = await asyncio.to_thread(list, (_measure(*each[1:]) for each in running))
        for (pod, supervisor, container), usage in zip(running, usages, strict=True):
            if usage.is_over and supervisor.container is container:
                supervisor.kill_for_memory(usage.victims)
            # The kernel refuses each user a process past the limit, but a container can have many users.
            if usage.threads > 2 * MAX_PROCESSES:
                pod.evict(f"It had more than {MAX_PROCESSES} processes and threads")


def measure_memory(supervisor: ContainerSupervisor, container: RunningContainer) -> int:
    """Return the bytes that count against a container's memory limit, with each shared page counted once."""
    tree = container.processes()
    figures = [_read_status(each) for each in tree]
    if not HAS_PROC:
        return sum(each.get("RssAnon", 0) for each in figures) * 1024
    shares = list(map(_proportional_bytes, tree, figures))
    return _add_up_shares(shares, supervisor) + _tmpfs_bytes(container.shared_memory)


def _add_up_shares(shares: list[tuple[int, int]], supervisor: ContainerSupervisor) -> int:
    """Return a container's memory outside /dev/shm, given each process's private and shared bytes."""
    # Shared memory is seen both as mapped pages and as files, and each view can miss some of it.
    shared = max(sum(shared for _, shared in shares), supervisor.unlinked_memory_bytes)
    return sum(private for private, _ in shares) + shared


def _measure(supervisor: ContainerSupervisor, container: RunningContainer) -> MemoryUsage:
    """Measure a container against its memory limit. File pages do not count: the kernel can drop them."""
    tree, limit = container.processes(), supervisor.spec.limits.memory_mib * 2**20
    room = limit - _tmpfs_bytes(container.shared_memory)
    figures = [_read_status(each) for each in tree]
    # These are cheap to read, but count a shared page once for each process.
    sizes = [sum(each.get(name, 0) for name in ("RssAnon", "RssShmem", "VmSwap")) * 1024 for each in figures]
    used = sum(sizes) + supervisor.unlinked_memory_bytes
    if used > room and HAS_PROC:
        shares = list(map(_proportional_bytes, tree, figures))
        used, sizes = _add_up_shares(shares, supervisor), list(map(sum, shares))
    victims = _choose_victims(dict(zip(tree, sizes, strict=True)), used - room) if used > room else []
    return MemoryUsage(used > room, victims, sum(each.get("Threads", 0) for each in figures))


def _choose_victims(sizes: dict[psutil.Process, int], excess: int) -> list[psutil.Process]:
    """Return the largest processes that together hold the excess, or none if all of them hold less."""
    victims = []
    for process in sorted(sizes, key=sizes.__getitem__, reverse=True):
        if not process_trees.is_guest(process):
            victims.append(process)
            if (excess := excess - sizes[process]) <= 0:
                return victims
    return []


def _tmpfs_bytes(tmpfs: Path | None) -> int:
    """Return the memory that a mounted tmpfs uses, where an empty file counts too, or 0 if there is none."""
    with suppress(OSError):
        if tmpfs and tmpfs.is_mount():
            status = os.statvfs(tmpfs)
            files = status.f_files - status.f_ffree
            return max((status.f_blocks - status.f_bfree) * status.f_frsize, files * BYTES_PER_FILE)
    return 0


def _read_status(process: psutil.Process) -> dict[str, int]:
    """Return the figures of /proc/PID/status. A main thread that has exited has none, so ask another."""
    with suppress(OSError, IndexError, psutil.Error):  # It may exit at any moment.
        if not HAS_PROC:
            return {"RssAnon": process.memory_info().rss // 1024}
        if "RssAnon" in (figures := _read_figures(Path(f"/proc/{process.pid}/status"))):
            return figures
        return _read_figures(Path(f"/proc/{process.threads()[-1].id}/status"))
    return {}


def _proportional_bytes(process: psutil.Process, status: dict[str, int]) -> tuple[int, int]:
    """Return the process's share of its private memory, and of shared memory outside /dev/shm."""
    try:
        figures = _read_figures(Path(f"/proc/{status.get('Pid', process.pid)}/smaps_rollup"))
        private = (figures["Pss_Anon"] + figures["SwapPss"]) * 1024
        if shared := figures["Pss_Shmem"] * 1024:
            shared -= sum(each.pss for each in process.memory_maps() if each.path.startswith("/dev/shm/"))
    except (PermissionError, psutil.AccessDenied):
        return status.get("RssAnon", 0) * 1024, 0
    except (OSError, KeyError, psutil.Error):
        return 0, 0
    return private, max(shared, 0)


def _read_figures(file: Path) -> dict[str, int]:
    """Return the numbers in a /proc file of "Name: number" lines, by name. The first line is skipped."""
    rows = map(bytes.split, file.read_bytes().splitlines()[1:])
    return {row[0][:-1].decode(): int(row[1]) for row in rows if len(row) > 1 and row[1].isdigit()}
