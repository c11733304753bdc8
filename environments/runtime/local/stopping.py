"""Asks a container's processes to stop, so that an app gets the signal whatever has started it."""

import asyncio
import signal
from collections.abc import Callable
from contextlib import suppress
from pathlib import PurePosixPath
from typing import NamedTuple

import psutil

from environments.runtime.local import trees

SHELLS = ("sh", "ash", "bash", "dash", "zsh")
LONGEST_POLL_S = 0.2


class Facts(NamedTuple):
    parent: int
    is_shell: bool
    has_terminal: bool


async def stop_all(processes: Callable[[], list[psutil.Process]], signum: int) -> None:
    """Signal the processes, and return when all but Kimo's guest have exited.

    A shell does not pass a signal on, so its children get it too. Any other parent is left to stop its own
    children, which get the signal only if they outlive it. `processes` lists parents before their children.
    """
    signalled, pause_s = set[psutil.Process](), 0.005
    while living := {each: facts for each in processes() if (facts := _facts_of(each))}:
        pids, shells = {each.pid for each in living}, set[int]()
        for process, facts in living.items():
            if process not in signalled and (facts.parent not in pids or facts.parent in shells):
                signalled.add(process)
                shells |= {process.pid} if facts.is_shell else set()
                # An interactive shell ignores SIGTERM.
                trees.send(signal.SIGHUP if facts.is_shell and facts.has_terminal else signum, [process])
        await asyncio.sleep(pause_s := min(pause_s * 1.5, LONGEST_POLL_S))


def _facts_of(process: psutil.Process) -> Facts | None:
    """Return None for a process that has exited, and for the guest, which ends with its container."""
    with suppress(psutil.Error), process.oneshot():
        has_exited = process.status() == psutil.STATUS_ZOMBIE and process.num_threads() == 1
        if not (has_exited or trees.is_guest(process)):
            program = PurePosixPath(next(iter(process.cmdline()), "")).name
            return Facts(process.ppid(), program in SHELLS, _has_terminal(process))
    return None


def _has_terminal(process: psutil.Process) -> bool:
    """psutil knows only the machine's own terminals, and not those of a container."""
    with suppress(OSError), open(f"/proc/{process.pid}/stat", "rb") as stat:  # noqa: PTH123
        return stat.read().rpartition(b")")[2].split()[4] != b"0"
    return False
