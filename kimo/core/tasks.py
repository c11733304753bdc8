import logging
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

from celery import Task, shared_task
from django.core.management import call_command
from django.db import transaction
from django.utils import timezone
from kombu.exceptions import OperationalError

from kimo.core.database import unit_of_work
from kimo.core.errors import Unavailable
from kimo.core.models import IdempotentRequest

IDEMPOTENCY_WINDOW = timedelta(hours=24)

log = logging.getLogger(__name__)


def enqueue(task: Task, *args: Any) -> None:
    """Queue a task after the commit. It only hurries work along that a row already says is due."""

    def send() -> None:
        try:
            task.apply_async(args, retry=False)
        except OperationalError as error:
            log.warning("Could not queue %s, so it waits for the tick: %s", task.name, error)

    transaction.on_commit(send, robust=True)


@contextmanager
def postponed_by_outages(work: str) -> Iterator[None]:
    """Rows keep their deadlines, so whatever an outage cuts short is taken up again."""
    try:
        with unit_of_work():
            yield
    except Unavailable as outage:
        log.warning("%s must wait: %s", work, outage)


@shared_task
def forget_expired() -> None:
    IdempotentRequest.objects.filter(created_at__lt=timezone.now() - IDEMPOTENCY_WINDOW).delete()
    call_command("clearsessions")
