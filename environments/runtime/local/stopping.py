"""Asks a container's processes to stop, so that an app gets the signal whatever has started it."""

import asyncio
import signal
from collections.abc import Callable
from contextlib import suppress
from pathlib import PurePosixPath
from typing import NamedTuple

import psutil

from environments.runtime.local import process_trees

SHELLS = ("sh", "ash", "bash", "dash", "zsh")
MAX_POLL_S = 0.2


class ProcessTraits(NamedTuple):
    parent: int
    is_shell: bool
    is_interactive_shell: bool


async def stop_all(processes: Callable[[], list[psutil.Process]], signum: int) -> None:
    """Signal the processes, and return when all but Kimo's guest have exited.

    A shell does not pass a signal on, so its children get it too. Any other parent is left to stop its own
    children, which get the signal only if they outlive it. `processes` lists parents before their children.
    """
    signalled, pause_s = set[psutil.Process](), 0.005
    while living := {each: info for each in processes() if (info := _read_traits(each))}:
        pids, shells = {each.pid for each in living}, set[int]()
        for process, info in living.items():
            if process not in signalled and (info.parent not in pids or info.parent in shells):
                signalled.add(process)
                if info.is_shell:
                    shells.add(process.pid)
                # An interactive shell ignores SIGTERM.
                process_trees.send_signal(signal.SIGHUP if info.is_interactive_shell else signum, [process])
        await asyncio.sleep(pause_s := min(pause_s * 1.5, MAX_POLL_S))


def _read_traits(process: psutil.Process) -> ProcessTraits | None:
    """Describe a process, or return None if it has exited or is the guest, which ends with its container."""
    with suppress(psutil.Error), process.oneshot():
        has_exited = process.status() == psutil.STATUS_ZOMBIE and process.num_threads() == 1
        if not (has_exited or process_trees.is_guest(process)):
            is_shell = PurePosixPath(next(iter(process.cmdline()), "")).name in SHELLS
            return ProcessTraits(process.ppid(), is_shell, is_shell and _has_terminal(process))
    return None


def _has_terminal(process: psutil.Process) -> bool:
    """Return whether the process has a controlling terminal. psutil does not see those of a container."""
    with suppress(OSError), open(f"/proc/{process.pid}/stat", "rb") as stat:  # noqa: PTH123
        return stat.read().rpartition(b")")[2].split()[4] != b"0"
    return False
