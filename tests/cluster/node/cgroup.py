"""A container's memory limit. The node measures, and shows plain files in place of a real cgroup's."""

import asyncio
import signal
from contextlib import suppress

import psutil

from environments.runtime.local.process_trees import send_signal

POLL_S = 0.5
# A real cgroup's files show its memory rising. These are written late, so the kill waits this many polls.
POLLS_BEFORE_GROUP_KILL = 6


class MemoryCgroup:
    """With `kills_group`, it is like cgroup v2 under a kubelet. Otherwise it kills one process, like v1."""

    def __init__(self, folder, *, kills_group):
        self.folder, self.kills_group, self.kills = folder, kills_group, 0

    def mount_options(self, limit):
        """Write the files of an empty cgroup, and return bubblewrap's options that mount them."""
        self._publish(limit, used=0)
        return ["--ro-bind", str(self.folder), "/sys/fs/cgroup" + ("" if self.kills_group else "/memory")]

    async def enforce(self, limit, members, on_kill):
        """Hold the processes that `members()` returns to the limit, for ever. Call `on_kill` at each kill."""
        polls_over = 0
        while limit:
            await asyncio.sleep(POLL_S)
            sizes = {}
            for process in members():
                with suppress(psutil.Error):
                    sizes[process] = process.memory_info().rss
            polls_over = polls_over + 1 if sum(sizes.values()) > limit else 0
            victims = []
            if polls_over > (POLLS_BEFORE_GROUP_KILL if self.kills_group else 0):
                victims = list(sizes) if self.kills_group else [max(sizes, key=sizes.get)]
                self.kills += 1
                on_kill()
            self._publish(limit, min(sum(sizes.values()), limit))
            send_signal(signal.SIGKILL, victims)

    def _publish(self, limit, used):
        """Replace each of the cgroup's files whole."""
        files = {"memory.oom_control": f"oom_kill_disable 0\nunder_oom 0\noom_kill {self.kills}"}
        if self.kills_group:
            files = {"memory.oom.group": 1, "memory.max": int(limit) or "max", "memory.current": int(used)}
            files |= {"memory.stat": f"anon {int(used)}", "memory.events": f"oom_kill {self.kills}"}
        self.folder.mkdir(exist_ok=True)
        for name, content in files.items():
            (draft := self.folder / ".draft").write_text(f"{content}\n")
            draft.rename(self.folder / name)
