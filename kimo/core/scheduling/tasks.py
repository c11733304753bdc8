import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from celery import Task
from django.db import connection, transaction
from kombu.exceptions import OperationalError

from kimo.core.db.connections import unit_of_work
from kimo.core.errors import Unavailable

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Message:
    task: Task
    args: tuple[Any, ...]

    def __call__(self) -> None:
        try:
            self.task.apply_async(self.args)
        except OperationalError as error:
            log.warning("Could not queue %s, so it waits for the tick: %s", self.task.name, error)
        except Exception:  # What has been committed must not look as if it had failed.
            log.exception("Could not queue %s", self.task.name)


def enqueue(task: Task, *args: Any) -> None:
    """Queue a task after the commit, once. It only hurries work along that a row already says is due."""
    message = Message(task, args)
    if not any(waiting == message for _, waiting, _ in connection.run_on_commit):
        transaction.on_commit(message)


@contextmanager
def postponed_by_outages(work: str) -> Iterator[None]:
    """Rows keep their deadlines, so whatever an outage cuts short is taken up again."""
    try:
        with unit_of_work():
            yield
    except Unavailable as outage:
        log.warning("%s must wait: %s", work, outage)
