"""Which of the machine's user and group ids stand for those inside containers."""

import os
import pwd
import shutil
import subprocess
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from environments.runtime.local.containers import syscalls
from environments.runtime.spec import USER_ID

COUNT = 65536
NOBODY = 65534
# Above the ranges that useradd and systemd hand out. Stored files have these ids, so it cannot change.
FIRST_FOR_ROOT = 1_900_000_000
GET_SUBORDINATE_IDS = (
    "Containers have only one user here, so apt-get, sudo, chown and changing user fail. For more, install "
    "newuidmap (the package uidmap or shadow-utils), run `sudo usermod --add-subuids 100000-165535 "
    "--add-subgids 100000-165535 $USER` with a range that is free in /etc/subuid, and restart Kimo"
)


@dataclass(frozen=True)
class IdMap:
    """Ids as the node's process sees them. Users and groups are mapped alike."""

    owner: int
    """Stands for user 1000. It is Kimo's own user, or nobody if that is root, so Kimo can back files up."""
    first: int | None = None
    """Stands for root, and the other ids follow it. With None, `owner` stands for a pod's only user."""
    name: str = "single"
    """It differs whenever the same file would get another owner on disk."""

    @property
    def has_many_users(self) -> bool:
        return self.first is not None

    def outside(self, inside: int) -> int:
        """Return the id that the node sees on a file which has this id in a container."""
        if self.first is None or inside == USER_ID:
            return self.owner
        return self.first + (inside if 0 <= inside < COUNT else NOBODY)

    def inside(self, outside: int) -> int:
        """Return the id that a container sees on a file, or user 1000 if it has none for that owner."""
        is_mapped = self.first is not None and outside != self.owner and 0 <= outside - self.first < COUNT
        return outside - (self.first or 0) if is_mapped else USER_ID

    def lines(self, only_id: int) -> str:
        """Return a pod's uid_map or gid_map. `only_id` is the id that it has if it can have just one."""
        if self.first is None:
            return f"{only_id} {self.owner} 1"
        above = USER_ID + 1
        ranges = [
            (0, self.first, USER_ID),
            (USER_ID, self.owner, 1),
            (above, self.first + above, COUNT - above),
        ]
        return "\n".join(f"{inside} {outside} {count}" for inside, outside, count in ranges)


def become_root_of_namespace() -> IdMap:
    """Give this process the rights to mount and to own containers' files, and return the ids for them.

    For an ordinary user that takes a new user namespace, so the process must not have threads yet.
    """
    if os.geteuid() == 0:
        is_mapped = int(Path("/proc/self/uid_map").read_text().split()[2]) > FIRST_FOR_ROOT + COUNT
        return IdMap(NOBODY, FIRST_FOR_ROOT, "root") if is_mapped else IdMap(NOBODY)
    user, group, pid = os.geteuid(), os.getegid(), os.getpid()
    first_user, first_group = _subordinate("/etc/subuid"), _subordinate("/etc/subgid")
    if not (first_user and first_group and shutil.which("newuidmap")):
        syscalls.unshare(syscalls.NEW_USER)
        for name, text in (("setgroups", "deny"), ("uid_map", f"0 {user} 1"), ("gid_map", f"0 {group} 1")):
            Path("/proc/self", name).write_text(text)
        return IdMap(0)
    script = f"read go && newuidmap {pid} 0 {user} 1 1 {first_user} {COUNT}"
    script += f" && newgidmap {pid} 0 {group} 1 1 {first_group} {COUNT}"
    # Started first, since these setuid programs work only from outside the namespace.
    with subprocess.Popen(
        script, shell=True, stdin=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    ) as mapper:
        syscalls.unshare(syscalls.NEW_USER)
        errors = mapper.communicate("\n")[1]
    if mapper.returncode:
        raise OSError(errors.strip())
    return IdMap(0, 1, f"{first_user}-{first_group}")


def _subordinate(path: str) -> int | None:
    """Return the start of this user's first range in /etc/subuid or /etc/subgid that is large enough."""
    with suppress(OSError, KeyError, ValueError):
        names = (pwd.getpwuid(os.geteuid()).pw_name, str(os.geteuid()))
        for name, *numbers in (line.split(":") for line in Path(path).read_text().split()):
            if name in names and len(numbers) == 2 and int(numbers[1]) >= COUNT:
                return int(numbers[0])
    return None
