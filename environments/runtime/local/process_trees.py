"""Lists, signals and measures a process together with its descendants."""

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import psutil

from environments.runtime.spec import GUEST_PROGRAM

KERNEL_LISTS_CHILDREN = Path("/proc/thread-self/children").exists()


def tree_of(pid: int) -> list[psutil.Process]:
    """Return the process and its descendants, parents before children, or nothing if it is gone."""
    tree: list[psutil.Process] = []
    with suppress(psutil.Error):
        tree.append(psutil.Process(pid))
        if not KERNEL_LISTS_CHILDREN:
            return tree + tree[0].children(recursive=True)  # This reads every process on the machine.
    for process in tree:
        for child in children_of(process.pid):
            with suppress(psutil.Error):
                tree.append(psutil.Process(child))
    return tree


def find_by_variable(variable: str, value: str) -> list[psutil.Process]:
    """Return the processes with that environment variable. With no pid namespace, it identifies daemons."""
    found = psutil.process_iter(["environ"], ad_value=None)
    return [each for each in found if (each.info["environ"] or {}).get(variable) == value]


def send_signal(signum: int, processes: Iterable[psutil.Process]) -> None:
    for process in processes:
        with suppress(psutil.Error):
            process.send_signal(signum)


def is_alive(pid: int) -> bool:
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


def is_guest(process: psutil.Process) -> bool:
    """Return whether the process has the name of Kimo's guest. A workload can take that name too."""
    with suppress(psutil.Error):
        return process.name() == GUEST_PROGRAM
    return False


def cpu_seconds(processes: Iterable[psutil.Process]) -> float:
    """Return the CPU time of the processes and of the children that they have waited for."""
    total = 0.0
    for process in processes:
        with suppress(psutil.Error):
            total += sum(process.cpu_times()[:4])
    return total


def is_unstopped(process: psutil.Process) -> bool:
    """Return whether the process exists, and is not stopped by a signal."""
    with suppress(psutil.Error):
        return process.status() != psutil.STATUS_STOPPED  # A zombie may still have threads that run.
    return False


def children_of(pid: int) -> list[int]:
    """Return the ids of the process's children, zombies included."""
    if not KERNEL_LISTS_CHILDREN:
        return [child.pid for child in psutil.Process(pid).children()]
    children: list[int] = []
    with suppress(OSError):
        for thread in Path(f"/proc/{pid}/task").iterdir():
            with suppress(OSError):
                children += map(int, (thread / "children").read_text().split())
    return children
