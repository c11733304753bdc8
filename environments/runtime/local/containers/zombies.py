"""Reaps the processes that crun leaves in a container's pid namespace.

A container cannot end while one of them is a zombie, and the host's process 1 may never reap them.
So the node is a subreaper, which makes it their parent.
"""

import asyncio
import os
import signal
from contextlib import suppress
from pathlib import Path

from environments.runtime.local import process_trees

PAUSE_S = 0.05


async def reap_forever() -> None:
    """Reap adopted zombies after each SIGCHLD, until the task is cancelled."""
    exited = asyncio.Event()
    asyncio.get_running_loop().add_signal_handler(signal.SIGCHLD, exited.set)
    while await exited.wait():
        exited.clear()
        _reap()
        await asyncio.sleep(PAUSE_S)


def _reap() -> None:
    """Reap each zombie child in a nested pid namespace. The others are left for asyncio to wait for."""
    for pid in process_trees.children_of(os.getpid()):
        with suppress(OSError):
            has_exited = os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)
            if has_exited and _pid_namespace_depth(pid) > _pid_namespace_depth("self"):
                os.waitpid(pid, os.WNOHANG)


def _pid_namespace_depth(pid: int | str) -> int:
    """Return in how many nested pid namespaces the process is."""
    status = Path(f"/proc/{pid}/status").read_bytes()
    return len(status.rpartition(b"\nNSpid:")[2].partition(b"\n")[0].split())
