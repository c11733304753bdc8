"""The space that is kept free for the database on a disk that workloads also fill."""

import os
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from kimo.core.errors import DiskFull

MAX_DEFAULT_RESERVE = 2**30
# A disk is also full when it can hold no more files, so each counts as at least this much.
BYTES_PER_FILE = 4096


@dataclass(frozen=True)
class Disk:
    """Below the reserve, workloads that write are stopped. Below half of it, new work is refused too."""

    path: Path
    setting: str
    """The variable that chooses `path`, by which messages name the disk."""
    reserve_mib: int | None = None
    """None means a quarter of the disk, and 1 GiB at most."""

    @cached_property
    def reserve_bytes(self) -> int:
        if self.reserve_mib is not None:
            return self.reserve_mib * 2**20
        status = os.statvfs(self.path)
        return min(status.f_blocks * status.f_frsize // 4, MAX_DEFAULT_RESERVE)

    def free_bytes(self) -> int:
        """Return the free space, or less if the disk is running out of inodes."""
        status = os.statvfs(self.path)
        free = status.f_bavail * status.f_frsize
        return min(free, status.f_favail * BYTES_PER_FILE) if status.f_files else free

    def bytes_above_reserve(self) -> int:
        """Return the free space outside the reserve. It is negative while the reserve is in use."""
        return self.free_bytes() - self.reserve_bytes

    def has_room_for_copies(self) -> bool:
        """Return whether snapshots and uploads may write here. They stop well before new work is refused."""
        return self.room_for_copies_bytes() >= 0

    def room_for_copies_bytes(self) -> int:
        """Return how much snapshots and uploads may still write here. It is negative if they must stop."""
        return self.free_bytes() - self.reserve_bytes * 3 // 4

    def describe_shortage(self) -> str:
        """Return a message that names the disk if it is too full for new work, or else an empty string."""
        if (free := self.free_bytes()) >= (needed := self.reserve_bytes // 2):
            return ""
        return (
            f"The disk of {self.setting} is nearly full: {free // 2**20} MiB are free, and new work needs "
            f"{needed // 2**20} MiB. Delete workloads, volumes or snapshots, or free some space."
        )

    def check_room(self) -> None:
        """Raise DiskFull if the disk is too full for new work."""
        if shortage := self.describe_shortage():
            raise DiskFull(shortage)


def admit_new_work() -> None:
    """Raise DiskFull if workloads share a disk with Kimo's data, and that is nearly full."""
    from django.conf import settings  # The supervisor and the node use this module too, without Django.

    if settings.RUNTIME == "local":
        settings.DISK.check_room()
