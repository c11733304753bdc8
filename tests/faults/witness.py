"""Asks the kernel which workloads run, so that Kimo is not judged by its own rows."""

import os
import re
import threading
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from kimo.core.db.ids import random_label

LOOK_S = 0.2
# In a pod's host name, or the path of its workspace. Failing those, its uid is in the path of its scratch.
POD = re.compile(r"\b(?:env|ins|ses)-[a-z0-9]{20}\b|(?<=/files/)[0-9a-f-]{36}")
VOLUME = re.compile(r"\bvol-[a-z0-9]{20}\b")


@dataclass
class Life:
    pod: str
    volumes: set[str]
    born_at: float
    seen_at: float
    missed_at: float = float("inf")


class Witness:
    """It knows a workload's main process by `mark`, its last argument, and a repeated run by `alarm`."""

    def __init__(self):
        self.mark, self.alarm = f"watched-{random_label(8)}", f"again-{random_label(8)}"
        self.lives, self.looks, self.repeated_runs = [], [], set()
        self._alive, self._stopping = {}, threading.Event()
        self._booted_at = time.time() - time.clock_gettime(time.CLOCK_BOOTTIME)

    def __enter__(self):
        threading.Thread(target=self._keep_looking, daemon=True).start()
        return self

    def __exit__(self, *_):
        self._stopping.set()

    def alive(self):
        return list(self._alive.values())

    def has_looked_within(self, start, end):
        """If not, a process may have come and gone unseen."""
        return any(start < began and ended < end for began, ended in self.looks)

    def _keep_looking(self):
        while not self._stopping.wait(LOOK_S):
            began, alive = time.time(), {}
            for pid in filter(str.isdigit, os.listdir("/proc")):  # noqa: PTH208
                with suppress(OSError):
                    if life := self._look_at(pid):
                        alive[pid], life.seen_at = life, began
            for pid in self._alive.keys() - alive.keys():
                self._alive[pid].missed_at = time.time()
            self._alive = alive
            self.looks.append((began, time.time()))

    def _look_at(self, pid):
        with open(f"/proc/{pid}/cmdline", "rb", buffering=0) as file:  # noqa: PTH123
            words = file.read(4096).decode(errors="replace").split("\0")[:-1]
        if not words or words[0] not in ("sh", "python3"):
            return None
        if words[-1].startswith(self.alarm):
            self.repeated_runs.add(words[-1].removeprefix(f"{self.alarm}-"))
        return (self._alive.get(pid) or self._meet(Path("/proc", pid))) if words[-1] == self.mark else None

    def _meet(self, process):
        mounts = (process / "mountinfo").read_text()
        ticks = int((process / "stat").read_text().rpartition(")")[2].split()[19])
        if not (pod := POD.search((process / "environ").read_text(errors="replace") + mounts)):
            return None  # It is ending.
        born_at = self._booted_at + ticks / os.sysconf("SC_CLK_TCK")
        self.lives.append(Life(pod[0], set(VOLUME.findall(mounts)), born_at, born_at))
        return self.lives[-1]
