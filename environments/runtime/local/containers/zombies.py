"""Reaps the processes that crun leaves in a container's pid namespace.

A container cannot end while one of them is a zombie, and the machine's process 1 may never reap them.
"""

import asyncio
import os
import signal
from contextlib import suppress
from pathlib import Path

from environments.runtime.local import trees
from environments.runtime.local.containers import syscalls

PAUSE_S = 0.05


def adopt() -> None:
    """Make this process the parent of its descendants that lose their own."""
    syscalls.become_subreaper()


async def reap_continually() -> None:
    """Reap whenever a child has exited, for ever."""
    exited = asyncio.Event()
    asyncio.get_running_loop().add_signal_handler(signal.SIGCHLD, exited.set)
    while await exited.wait():
        exited.clear()
        _reap()
        await asyncio.sleep(PAUSE_S)


def _reap() -> None:
    """Reap each adopted zombie. Those that asyncio waits for are in no nested namespace, and are left."""
    for pid in trees.children_of(os.getpid()):
        with suppress(OSError):
            if os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT) and _depth(pid) > _depth(
                "self"
            ):
                os.waitpid(pid, os.WNOHANG)


def _depth(pid: int | str) -> int:
    """Return in how many pid namespaces the process is."""
    return len(
        Path(f"/proc/{pid}/status").read_bytes().rpartition(b"\nNSpid:")[2].partition(b"\n")[0].split()
    )
