"""Lets the guest start threads when its commands have used up their limit of processes.

The guest raises its own soft limit to the hard one, and each command gets the soft limit that the pod had.
"""

import resource
import threading
from collections.abc import Iterator
from contextlib import contextmanager

SOFT_LIMIT, HARD_LIMIT = resource.getrlimit(resource.RLIMIT_NPROC)
_spawning = threading.Lock()


def take() -> None:
    """Raise this process's soft limit to its hard limit."""
    resource.setrlimit(resource.RLIMIT_NPROC, (HARD_LIMIT, HARD_LIMIT))


@contextmanager
def withheld() -> Iterator[None]:
    """Restore the pod's soft limit, so that a process which starts in this block inherits that."""
    with _spawning:
        resource.setrlimit(resource.RLIMIT_NPROC, (SOFT_LIMIT, HARD_LIMIT))
        try:
            yield
        finally:
            take()
