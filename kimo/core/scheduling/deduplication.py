"""Makes identical tasks that are waiting in one worker run only once.

Every task reads what to do from rows, so the first to start does the work of all. Without this, a
worker that falls behind is sent each object again when its claim ends, and falls further behind.
"""

import threading
from typing import Any
from weakref import WeakValueDictionary

from celery.signals import task_received


class DuplicateGroup:
    """Waiting tasks with the same name and arguments. Only the one that acquires `started` runs."""

    def __init__(self, signature: str) -> None:
        self.signature, self.started = signature, threading.Lock()


# Only waiting tasks keep a group alive, so a task that expires leaves nothing here.
_waiting: WeakValueDictionary[str, DuplicateGroup] = WeakValueDictionary()


@task_received.connect
def join_group(request: Any, **_: Any) -> None:
    """Put a task that has just arrived in the group of its waiting duplicates, or in a new one."""
    signature = f"{request.name}{request.args}{request.kwargs}"
    # Celery has no documented way to pass a value to the task. tests/kimo/test_private_apis.py pins this.
    request.request_dict["duplicates"] = _waiting.setdefault(signature, DuplicateGroup(signature))


def claim_run(context: Any) -> bool:
    """Return whether the task is the first of its group to start. If so, later arrivals form a new group."""
    if not (group := context.get("duplicates")):
        return True
    if is_first := group.started.acquire(blocking=False):
        del _waiting[group.signature]
    return is_first
