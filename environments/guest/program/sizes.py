"""Measures workspaces on the shared volume, where no kubelet does. Their pods may be running."""

import os
import stat
import threading
from collections.abc import Collection, Iterator
from contextlib import ExitStack, suppress

from . import files, server, volumes
from .channel import Channel
from .wire import CallError

BYTES_PER_FILE = 4096
# Files could be hidden below any depth at which the count stopped, so a deeper tree counts as too large.
MAX_LEVELS = 2000

_measure_lock = threading.Lock()


def measure(channel: Channel, limits: dict[str, int]) -> None:
    """Send the bytes that each of these folders in $WORKSPACE takes, counted until they pass its limit."""
    with server.acquire_or_raise(_measure_lock, CallError("busy", "A measurement is already running.")):
        root, mounted = os.environb[b"WORKSPACE"], volumes.identify_roots()
        sizes = [
            count_bytes(os.path.join(root, path.encode()), limit, mounted) for path, limit in limits.items()
        ]
    channel.send({"sizes": sizes})


def count_bytes(top: bytes, limit: int, skipped: Collection[tuple[int, int]] = ()) -> int:
    """Return the disk that the folder uses, counted until past `limit`, or `limit + 1` if it is too deep.

    Symlinks are not followed, and hard links count once. The result is at least BYTES_PER_FILE per entry.
    `skipped` has the device and inode of each folder whose content does not count.
    """
    used_bytes = count = 0
    counted_inodes: set[int] = set()
    # For each open folder: what closes it, its descriptor, and the names that are yet to be counted.
    levels: list[tuple[ExitStack, int | None, Iterator[bytes]]] = [(ExitStack(), None, iter([top]))]
    try:
        while levels and max(used_bytes, count * BYTES_PER_FILE) <= limit and len(levels) <= MAX_LEVELS:
            closing, folder_fd, names = levels[-1]
            with suppress(OSError):  # The workspace's pod may remove or rename anything at any moment.
                if (name := next(names, None)) is None:
                    levels.pop()
                    closing.close()
                    continue
                status, count = os.lstat(name, dir_fd=folder_fd), count + 1
                if status.st_ino not in counted_inodes:
                    used_bytes += status.st_blocks * 512
                if stat.S_ISDIR(status.st_mode) and (status.st_dev, status.st_ino) not in skipped:
                    with ExitStack() as opening:
                        child_fd = opening.enter_context(files.open_readable(folder_fd, name, status))
                        children = map(os.fsencode, os.listdir(child_fd))
                        levels.append((opening.pop_all(), child_fd, children))
                elif status.st_nlink > 1:
                    counted_inodes.add(status.st_ino)
        counted = max(used_bytes, count * BYTES_PER_FILE)
        return limit + 1 if levels and counted <= limit else counted
    finally:
        for closing, _, _ in reversed(levels):
            with suppress(OSError):
                closing.close()
