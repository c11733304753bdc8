"""Measures workspaces on the shared volume, where no kubelet does. Their pods may be running."""

import os
import stat
import threading
from collections.abc import Iterator
from contextlib import ExitStack, suppress

from . import files
from .link import Link
from .wire import Refusal

BYTES_PER_FILE = 4096
# Files could be hidden below any depth at which the count stopped, so a deeper tree counts as too large.
DEEPEST = 2000

_measuring = threading.Lock()


def find_oversized(link: Link, limits: dict[str, int]) -> None:
    """Send the names of the folders in $WORKSPACE that take more bytes than their limits."""
    if not _measuring.acquire(blocking=False):
        raise Refusal("busy", "An earlier measurement is still under way.")
    try:
        root = os.environb[b"WORKSPACE"]
        names = [name for name, limit in limits.items() if _exceeds(os.path.join(root, name.encode()), limit)]
    finally:
        _measuring.release()
    link.send({"names": names})


def _exceeds(top: bytes, limit: int) -> bool:
    """Return whether the folder takes more disk than the limit. No link is followed."""
    used = count = 0
    linked: set[int] = set()
    levels: list[tuple[ExitStack, int | None, Iterator[bytes]]] = [(ExitStack(), None, iter([top]))]
    try:
        while levels and max(used, count * BYTES_PER_FILE) <= limit and len(levels) <= DEEPEST:
            closing, folder, names = levels[-1]
            with suppress(OSError):  # Its pod may remove or rename anything at any moment.
                if (name := next(names, None)) is None:
                    levels.pop()
                    closing.close()
                    continue
                status, count = os.lstat(name, dir_fd=folder), count + 1
                used += 0 if status.st_ino in linked else status.st_blocks * 512
                if stat.S_ISDIR(status.st_mode):
                    with ExitStack() as opening:
                        inner = opening.enter_context(files.opened(folder, name, status))
                        listed = map(os.fsencode, os.listdir(inner))
                        levels.append((opening.pop_all(), inner, listed))
                elif status.st_nlink > 1:
                    linked.add(status.st_ino)
        return bool(levels)
    finally:
        for closing, _, _ in reversed(levels):
            with suppress(OSError):
                closing.close()
