"""A ballast file, which is deleted to give the database some room if anything fills the disk."""

import os
from contextlib import suppress

from kimo.core.storage.disk import Disk

NAME = "ballast"
MAX_BYTES = 64 * 2**20


def adjust(disk: Disk) -> None:
    """Delete the file if the disk is almost full, and create it again once there is room."""
    with suppress(OSError, AttributeError):  # The home may not exist yet, and macOS has no posix_fallocate.
        file, free = disk.path / NAME, disk.free_bytes()
        size = min(disk.reserve_bytes // 4, MAX_BYTES)
        if free < size // 2:
            file.unlink(missing_ok=True)
        elif free > disk.reserve_bytes + size and not file.exists():
            with file.open("wb") as ballast:
                os.posix_fallocate(ballast.fileno(), 0, size)
