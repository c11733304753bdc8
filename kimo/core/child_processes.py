"""Keeps child processes from outliving a parent that was killed outright."""

import ctypes
import os
import signal
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import psutil

PR_SET_PDEATHSIG = 1


def die_with_parent(signum: signal.Signals) -> Callable[[], object] | None:
    """Return a `preexec_fn` that has the child sent `signum` when its parent dies, or None off Linux."""
    if sys.platform != "linux":
        return None
    prctl = ctypes.CDLL(None).prctl
    return lambda: prctl(PR_SET_PDEATHSIG, int(signum))


class PidRegistry:
    """A folder with one pid file for each process group that was started and has not been seen to end."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        folder.mkdir(parents=True, exist_ok=True)

    def add(self, pid: int) -> None:
        """Record the process with its start time, which tells it from a later one with the same pid."""
        with suppress(psutil.NoSuchProcess, OSError):  # A full disk must not stop a restart.
            (self.folder / str(pid)).write_text(_start_time(psutil.Process(pid)))

    def remove(self, pid: int) -> None:
        (self.folder / str(pid)).unlink(missing_ok=True)

    def kill_leftovers(self, timeout_s: float = 5) -> None:
        """Send each recorded group that still runs SIGTERM, then SIGKILL after the timeout, and forget it."""
        leftovers = []
        for entry in self.folder.iterdir():
            with suppress(psutil.Error):
                process = psutil.Process(int(entry.name))
                # The pid alone proves nothing: another process may have been given it since.
                if _start_time(process) == entry.read_text() and process.status() != psutil.STATUS_ZOMBIE:
                    signal_group(process.pid, signal.SIGTERM)
                    leftovers.append(process)
            entry.unlink()
        for process in psutil.wait_procs(leftovers, timeout_s)[1]:
            signal_group(process.pid, signal.SIGKILL)
        psutil.wait_procs(leftovers, 1)


def signal_group(leader: int, signum: signal.Signals) -> None:
    """Signal the process group if it still exists. Raises ValueError for a group id of 1 or less."""
    if leader <= 1:
        raise ValueError(f"Process group {leader} would reach far more than one child.")
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(leader, signum)


def _start_time(process: psutil.Process) -> str:
    return f"{process.create_time():.2f}"
