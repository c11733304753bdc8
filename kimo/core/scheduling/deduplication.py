"""Equal tasks that wait in one worker run once.

Every task reads what to do from rows, so the first to start does the work of all. Without this, a
worker that falls behind is sent each object again when its lease ends, and falls further behind.
"""

import threading
from typing import Any
from weakref import WeakValueDictionary

from celery.signals import task_received


class Turn:
    def __init__(self, work: str) -> None:
        self.work, self.taken = work, threading.Lock()


# Only waiting tasks keep a turn alive, so one that expires leaves nothing here.
_open: WeakValueDictionary[str, Turn] = WeakValueDictionary()


@task_received.connect
def share_turn(request: Any, **_: Any) -> None:
    work = f"{request.name}{request.args}{request.kwargs}"
    request.request_dict["turn"] = _open.setdefault(work, Turn(work))


def take_turn(context: Any) -> bool:
    """False if a twin has started since this task arrived. One that arrives from now on gets a new turn."""
    if not (turn := context.get("turn")):
        return True
    if is_first := turn.taken.acquire(blocking=False):
        del _open[turn.work]
    return is_first
