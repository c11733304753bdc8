"""Lets the guest start threads when its commands have used up their limit of processes.

The guest raises its own soft limit to the hard one, and each command gets the soft limit that the pod had.
"""

import resource
import threading
from collections.abc import Iterator
from contextlib import contextmanager

SOFT_LIMIT, HARD_LIMIT = resource.getrlimit(resource.RLIMIT_NPROC)
_spawn_lock = threading.Lock()


def raise_soft_limit() -> None:
    """Raise this process's soft limit on processes and threads to its hard limit."""
    resource.setrlimit(resource.RLIMIT_NPROC, (HARD_LIMIT, HARD_LIMIT))


@contextmanager
def original_soft_limit() -> Iterator[None]:
    """Restore the pod's soft limit on processes during the block, for a child started there to inherit."""
    with _spawn_lock:
        resource.setrlimit(resource.RLIMIT_NPROC, (SOFT_LIMIT, HARD_LIMIT))
        try:
            yield
        finally:
            raise_soft_limit()
