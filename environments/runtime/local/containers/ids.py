"""Maps the user and group ids inside containers to ids on the host."""

import os
import pwd
import shutil
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from subprocess import PIPE, Popen

from environments.runtime.local.containers import syscalls
from environments.runtime.spec import USER_ID

ID_COUNT = 65536
NOBODY = 65534
# Where containers' ids begin if Kimo runs as root: above the ranges that useradd and systemd hand out.
# Stored files have these ids, so it cannot change.
FIRST_ID_AS_ROOT = 1_900_000_000
SUBORDINATE_IDS_HINT = (
    "Containers have only one user here, so apt-get, sudo, chown and changing user fail. For more, install "
    "newuidmap (the package uidmap or shadow-utils), run `sudo usermod --add-subuids 100000-165535 "
    "--add-subgids 100000-165535 $USER` with a range that is free in /etc/subuid, and restart Kimo"
)


@dataclass(frozen=True)
class IdMap:
    """Maps containers' ids to the ids that the node's process sees. Users and groups are mapped alike."""

    owner: int
    """The id for user 1000: Kimo's own user, or nobody if that is root, so that Kimo can back files up."""
    first: int | None = None
    """The id for root, which the other ids follow. If it is None, a pod has one user, mapped to `owner`."""
    name: str = "single"
    """Identifies the map. It differs whenever the same file would get another owner on disk."""

    @property
    def has_many_users(self) -> bool:
        return self.first is not None

    def to_host(self, inside: int) -> int:
        """Return the id that the node sees on a file which has this id in a container."""
        if self.first is None or inside == USER_ID:
            return self.owner
        return self.first + (inside if 0 <= inside < ID_COUNT else NOBODY)

    def to_container(self, outside: int) -> int:
        """Return the id that a container sees on a file, or user 1000 if it has none for that owner."""
        if self.first is not None and outside != self.owner and 0 <= outside - self.first < ID_COUNT:
            return outside - self.first
        return USER_ID

    def format_map(self, only_id: int) -> str:
        """Return a pod's uid_map or gid_map. `only_id` is the id to map if the pod can have just one."""
        if self.first is None:
            return f"{only_id} {self.owner} 1"
        above = USER_ID + 1
        ranges = [
            (0, self.first, USER_ID),
            (USER_ID, self.owner, 1),
            (above, self.first + above, ID_COUNT - above),
        ]
        return "\n".join(f"{inside} {outside} {count}" for inside, outside, count in ranges)


def become_root_of_namespace() -> IdMap:
    """Give this process the rights to mount and to own containers' files, and return the id map.

    For an ordinary user that takes a new user namespace, so the process must not have threads yet.
    """
    if os.geteuid() == 0:
        is_mapped = int(Path("/proc/self/uid_map").read_text().split()[2]) > FIRST_ID_AS_ROOT + ID_COUNT
        return IdMap(NOBODY, FIRST_ID_AS_ROOT, "root") if is_mapped else IdMap(NOBODY)
    user, group, pid = os.geteuid(), os.getegid(), os.getpid()
    first_user, first_group = _first_subordinate_id("/etc/subuid"), _first_subordinate_id("/etc/subgid")
    if not (first_user and first_group and shutil.which("newuidmap")):
        syscalls.unshare(syscalls.NEW_USER)
        for name, text in (("setgroups", "deny"), ("uid_map", f"0 {user} 1"), ("gid_map", f"0 {group} 1")):
            Path("/proc/self", name).write_text(text)
        return IdMap(0)
    script = f"read go && newuidmap {pid} 0 {user} 1 1 {first_user} {ID_COUNT}"
    script += f" && newgidmap {pid} 0 {group} 1 1 {first_group} {ID_COUNT}"
    # Started first, since these setuid programs work only from outside the namespace.
    with Popen(script, shell=True, stdin=PIPE, stderr=PIPE, text=True) as mapper:
        syscalls.unshare(syscalls.NEW_USER)
        errors = mapper.communicate("\n")[1]
    if mapper.returncode:
        raise OSError(errors.strip())
    return IdMap(0, 1, f"{first_user}-{first_group}")


def _first_subordinate_id(path: str) -> int | None:
    """Return the start of this user's first range in /etc/subuid or /etc/subgid that is large enough."""
    with suppress(OSError, KeyError, ValueError):
        names = (pwd.getpwuid(os.geteuid()).pw_name, str(os.geteuid()))
        for name, *numbers in (line.split(":") for line in Path(path).read_text().split()):
            if name in names and len(numbers) == 2 and int(numbers[1]) >= ID_COUNT:
                return int(numbers[0])
    return None
