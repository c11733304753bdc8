"""Reads from /proc which workloads run, so that Kimo is not judged by its own rows."""

import os
import re
import threading
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from kimo.core.db.ids import random_label

POLL_S = 0.2
# A workload's id is in the pod's host name or workspace path. Failing that, the pod's uid is in the path of
# its scratch folder.
POD = re.compile(r"\b(?:env|ins|ses)-[a-z0-9]{20}\b|(?<=/files/)[0-9a-f-]{36}")
VOLUME = re.compile(r"\bvol-[a-z0-9]{20}\b")


@dataclass
class ProcessRecord:
    pod: str
    volumes: set[str]
    started_at: float
    last_seen_at: float
    gone_at: float = float("inf")


class ProcessMonitor:
    """Polls /proc, and records when each workload's main process ran.

    A main process has `mark` as its last argument. That of a repeated run begins with `alarm`.
    """

    def __init__(self):
        self.mark, self.alarm = f"watched-{random_label(8)}", f"again-{random_label(8)}"
        self.lifetimes, self.polls, self.repeated_runs = [], [], set()
        self._alive, self._stopping = {}, threading.Event()
        self._booted_at = time.time() - time.clock_gettime(time.CLOCK_BOOTTIME)

    def __enter__(self):
        threading.Thread(target=self._poll_forever, daemon=True).start()
        return self

    def __exit__(self, *_):
        self._stopping.set()

    def alive(self):
        return list(self._alive.values())

    def has_polled_within(self, start, end):
        """Return whether a whole poll fell in that span. If none did, a process may have run unseen."""
        return any(start < began and ended < end for began, ended in self.polls)

    def _poll_forever(self):
        while not self._stopping.wait(POLL_S):
            began, alive = time.time(), {}
            for pid in filter(str.isdigit, os.listdir("/proc")):  # noqa: PTH208
                with suppress(OSError):
                    if record := self._inspect(pid):
                        alive[pid], record.last_seen_at = record, began
            for pid in self._alive.keys() - alive.keys():
                self._alive[pid].gone_at = time.time()
            self._alive = alive
            self.polls.append((began, time.time()))

    def _inspect(self, pid):
        with open(f"/proc/{pid}/cmdline", "rb", buffering=0) as file:  # noqa: PTH123
            words = file.read(4096).decode(errors="replace").split("\0")[:-1]
        if not words or words[0] not in ("sh", "python3"):
            return None
        if words[-1].startswith(self.alarm):
            self.repeated_runs.add(words[-1].removeprefix(f"{self.alarm}-"))
        return (self._alive.get(pid) or self._record(Path("/proc", pid))) if words[-1] == self.mark else None

    def _record(self, process):
        mounts = (process / "mountinfo").read_text()
        ticks = int((process / "stat").read_text().rpartition(")")[2].split()[19])
        if not (pod := POD.search((process / "environ").read_text(errors="replace") + mounts)):
            return None  # The process is exiting.
        started_at = self._booted_at + ticks / os.sysconf("SC_CLK_TCK")
        self.lifetimes.append(ProcessRecord(pod[0], set(VOLUME.findall(mounts)), started_at, started_at))
        return self.lifetimes[-1]
