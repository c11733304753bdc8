"""Finding and signalling processes. Always by id: a signal to -1 could reach far beyond the pod."""

import os
import signal
import time
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

# In the environment of all that a command starts, so that a daemon can be traced back to it.
MARK = "KIMO_PROCESS"
OOM_COUNTERS = ("/sys/fs/cgroup/memory.events", "/sys/fs/cgroup/memory/memory.oom_control")
MOST_ROUNDS = 100


class Entry(NamedTuple):
    pid: int
    state: str
    parent: int
    session: int


def kill_tree(root: int | None, mark: str) -> None:
    """The root leads a session. What has left that is found by its parent or its mark."""
    tag = f"{MARK}={mark}\0".encode()
    for _ in range(MOST_ROUNDS):
        doomed = _with_descendants(lambda entry: entry.session == root or tag in _environment(entry.pid))
        for entry in doomed:
            _signal(entry.pid, signal.SIGKILL)
        if not doomed:
            break
        time.sleep(0.002)
    with suppress(OSError):
        if root:
            os.killpg(root, signal.SIGKILL)  # All that can be done where there is no /proc.


def stop_all(*, whole_pod: bool) -> list[int]:
    """Returns those that it stopped, parents first. A shell that saw its child stop would disown the job."""
    stopped: list[int] = []
    for _ in range(MOST_ROUNDS):
        chosen = _with_descendants(lambda entry: whole_pod or _is_marked(entry))
        awake = {entry.pid: entry for entry in chosen if entry.state not in "Tt" and entry.pid not in stopped}
        if not awake:
            break
        eldest = [pid for pid, entry in awake.items() if entry.parent not in awake]
        stopped += eldest
        _await_stop([pid for pid in eldest if _signal(pid, signal.SIGSTOP)])
    return stopped


def continue_all(stopped: list[int]) -> None:
    for pid in reversed(stopped):
        _signal(pid, signal.SIGCONT)


def open_files(*, whole_pod: bool) -> set[str]:
    """Of what the guest has started, and of the rest of its container. A service has other mounts."""
    names, mounts = set(), _link("/proc/self/ns/mnt") if whole_pod else None
    for entry in _with_descendants(
        lambda each: _is_marked(each) or _link(f"/proc/{each.pid}/ns/mnt") == mounts
    ):
        with suppress(OSError):
            names |= {
                _link(f"/proc/{entry.pid}/fd/{number}") for number in os.listdir(f"/proc/{entry.pid}/fd")
            }
    return names


def oom_kills() -> int:
    """Return how often the kernel or the local node has killed a process here for lack of memory."""
    for path in (os.environ.get("KIMO_MEMORY_EVENTS", ""), *OOM_COUNTERS):
        for line in _read(path).splitlines():
            if line.startswith(b"oom_kill "):
                return int(line.split()[1])
    return 0


def cpu_seconds() -> float:
    """Return the CPU time of all other processes, and of the children that any process has waited for."""
    ticks = 0
    for name in filter(str.isdecimal, os.listdir("/proc")):
        times = _read(f"/proc/{name}/stat").rpartition(b")")[2].split()[11:15]
        ticks += sum(map(int, times[2:] if int(name) == os.getpid() else times))
    return ticks / os.sysconf("SC_CLK_TCK")


def offer_to_oom_killer(pid: int) -> None:
    """So that it takes a command before it takes the guest."""
    with suppress(OSError), open(f"/proc/{pid}/oom_score_adj", "w") as score:
        score.write("1000")


def first_environment() -> dict[str, str]:
    """Without what Python added to it at its start."""
    pairs = (os.fsdecode(pair).partition("=") for pair in _read("/proc/self/environ").split(b"\0") if pair)
    return {name: value for name, _, value in pairs} or dict(os.environ)


def _is_marked(entry: Entry) -> bool:
    return f"{MARK}=".encode() in _environment(entry.pid)


def _with_descendants(is_chosen: Callable[[Entry], bool]) -> list[Entry]:
    others = []
    with suppress(OSError):
        pids = {int(name) for name in os.listdir("/proc") if name.isdecimal()} - {1, os.getpid()}
        others = [entry for entry in map(_entry, pids) if entry and entry.state not in "ZX"]
    found = {entry.pid: entry for entry in others if is_chosen(entry)}
    while more := {entry.pid: entry for entry in others if entry.parent in found and entry.pid not in found}:
        found |= more
    return list(found.values())


def _await_stop(pids: list[int]) -> None:
    deadline = time.monotonic() + 0.2
    for pid in pids:
        while (entry := _entry(pid)) and entry.state not in "TtZX" and time.monotonic() < deadline:
            time.sleep(0.001)


def _entry(pid: int) -> Entry | None:
    fields = _read(f"/proc/{pid}/stat").rpartition(b")")[2].split()
    return Entry(pid, fields[0].decode(), int(fields[1]), int(fields[3])) if fields else None


def _environment(pid: int) -> bytes:
    return _read(f"/proc/{pid}/environ")


def _link(path: str) -> str:
    with suppress(OSError):
        return os.readlink(path)
    return ""


def _read(path: str) -> bytes:
    with suppress(OSError), open(path, "rb") as file:
        return file.read()
    return b""


def _signal(pid: int, signum: int) -> bool:
    with suppress(OSError):
        os.kill(pid, signum)
        return True
    return False
