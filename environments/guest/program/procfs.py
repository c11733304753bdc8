"""Finds processes in /proc and signals them, always by pid: a signal to -1 could reach beyond the pod."""

import os
import signal
import time
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

from .credentials import as_owner_of

# Holds a command's id. All that the command starts inherits it, so that a daemon can be traced back.
MARKER_VARIABLE = "KIMO_PROCESS"
OOM_COUNTERS = ("/sys/fs/cgroup/memory.events", "/sys/fs/cgroup/memory/memory.oom_control")
MAX_ROUNDS = 100
PAGE_BYTES = os.sysconf("SC_PAGE_SIZE")

_own_oom_kills = 0


class ProcStat(NamedTuple):
    pid: int
    state: str
    parent: int
    session: int


def kill_tree(leader: int | None, process_id: str) -> None:
    """SIGKILL the processes in the session of `leader` or marked with `process_id`, and their descendants."""
    marker = f"{MARKER_VARIABLE}={process_id}\0".encode()
    for _ in range(MAX_ROUNDS):
        victims = _find_with_descendants(lambda each: each.session == leader or marker in _environ(each.pid))
        for process in victims:
            _try_signal(process.pid, signal.SIGKILL)
        if not victims:
            break
        time.sleep(0.002)
    with suppress(OSError):
        if leader:
            os.killpg(leader, signal.SIGKILL)  # All that can be done where there is no /proc.


def stop_all(*, whole_pod: bool) -> list[int]:
    """SIGSTOP the guest's commands, or with `whole_pod` all other processes but pid 1, and return the pids.

    Parents are stopped and listed first, since a shell that saw its child stop would disown the job.
    """
    stopped: list[int] = []
    for _ in range(MAX_ROUNDS):
        processes = _find_with_descendants(lambda process: whole_pod or _is_marked(process))
        running = {each.pid: each for each in processes if each.state not in "Tt" and each.pid not in stopped}
        if not running:
            break
        top_pids = [pid for pid, process in running.items() if process.parent not in running]
        stopped += top_pids
        _wait_for_state([pid for pid in top_pids if _try_signal(pid, signal.SIGSTOP)], "TtZX", timeout_s=0.2)
    return stopped


def continue_all(stopped: list[int]) -> None:
    """SIGCONT the pids that `stop_all` returned, children first."""
    for pid in reversed(stopped):
        _try_signal(pid, signal.SIGCONT)


def list_open_files(*, whole_pod: bool) -> set[str]:
    """Return what the descriptors of the guest's commands point to, such as "socket:[123]".

    With `whole_pod`, include all processes in the guest's mount namespace, which leaves out services.
    """
    names: set[str] = set()
    namespace = _read_link("/proc/self/ns/mnt") if whole_pod else None
    for process in _find_with_descendants(
        lambda each: _is_marked(each) or _mount_namespace(each.pid) == namespace
    ):
        folder = f"/proc/{process.pid}/fd"
        with suppress(OSError), as_owner_of(process.pid):
            names |= {_read_link(f"{folder}/{number}") for number in os.listdir(folder)}
    return names


def count_oom_kills() -> int:
    """Return how often the kernel, the local node or the guest has killed a process for lack of memory."""
    for path in (os.environ.get("KIMO_MEMORY_EVENTS", ""), *OOM_COUNTERS):
        for line in _read_file(path).splitlines():
            if line.startswith(b"oom_kill "):
                return int(line.split()[1]) + _own_oom_kills
    return _own_oom_kills


def measure_commands() -> dict[int, int]:
    """Return the bytes of memory that each process of the guest's commands holds, by pid."""
    return {each.pid: _held_bytes(each.pid) for each in _find_with_descendants(_is_marked)}


def kill_for_memory(pid: int) -> None:
    """SIGKILL the process, count that as an out-of-memory kill, and wait a second at most for it to exit."""
    global _own_oom_kills
    _own_oom_kills += 1
    _try_signal(pid, signal.SIGKILL)
    _wait_for_state([pid], "ZX", timeout_s=1)


def cpu_seconds() -> float:
    """Return the CPU time of all other processes, and of the children that any process has waited for."""
    ticks = 0
    for name in filter(str.isdecimal, os.listdir("/proc")):
        times = _read_file(f"/proc/{name}/stat").rpartition(b")")[2].split()[11:15]
        ticks += sum(map(int, times[2:] if int(name) == os.getpid() else times))
    return ticks / os.sysconf("SC_CLK_TCK")


def raise_oom_score(pid: int) -> None:
    """Make the kernel's OOM killer choose this process before the guest, if that can be set."""
    with suppress(OSError), open(f"/proc/{pid}/oom_score_adj", "w") as score:
        score.write("1000")


def initial_environment() -> dict[str, str]:
    """Return the variables that this process was started with, without those that Python has added."""
    variables = _read_file("/proc/self/environ").split(b"\0")
    pairs = (os.fsdecode(variable).partition("=") for variable in variables if variable)
    return {name: value for name, _, value in pairs} or dict(os.environ)


def _is_marked(process: ProcStat) -> bool:
    """Return whether the process has inherited the variable that marks the guest's commands."""
    return f"{MARKER_VARIABLE}=".encode() in _environ(process.pid)


def _find_with_descendants(matches: Callable[[ProcStat], bool]) -> list[ProcStat]:
    """Return the live processes that match, and their descendants, but never pid 1 or the guest."""
    others = []
    with suppress(OSError):
        pids = {int(name) for name in os.listdir("/proc") if name.isdecimal()} - {1, os.getpid()}
        others = [process for process in map(_read_stat, pids) if process and process.state not in "ZX"]
    found = {process.pid: process for process in others if matches(process)}
    while children := {each.pid: each for each in others if each.parent in found and each.pid not in found}:
        found |= children
    return list(found.values())


def _held_bytes(pid: int) -> int:
    """Return the process's resident memory without mapped files, which the kernel can drop, or 0 if gone."""
    pages = _read_file(f"/proc/{pid}/statm").split()
    return (int(pages[1]) - int(pages[2])) * PAGE_BYTES if pages else 0


def _wait_for_state(pids: list[int], states: str, timeout_s: float) -> None:
    """Wait until each process is gone or in one of these states, for `timeout_s` at most in all."""
    deadline = time.monotonic() + timeout_s
    for pid in pids:
        while (process := _read_stat(pid)) and process.state not in states and time.monotonic() < deadline:
            time.sleep(0.001)


def _read_stat(pid: int) -> ProcStat | None:
    """Return the process's state, parent and session, or None if it is gone."""
    fields = _read_file(f"/proc/{pid}/stat").rpartition(b")")[2].split()
    return ProcStat(pid, fields[0].decode(), int(fields[1]), int(fields[3])) if fields else None


def _environ(pid: int) -> bytes:
    with as_owner_of(pid):
        return _read_file(f"/proc/{pid}/environ")


def _mount_namespace(pid: int) -> str:
    with as_owner_of(pid):
        return _read_link(f"/proc/{pid}/ns/mnt")


def _read_link(path: str) -> str:
    with suppress(OSError):
        return os.readlink(path)
    return ""


def _read_file(path: str) -> bytes:
    with suppress(OSError), open(path, "rb") as file:
        return file.read()
    return b""


def _try_signal(pid: int, signum: int) -> bool:
    with suppress(OSError):
        os.kill(pid, signum)
        return True
    return False
