"""Connections outside the request cycle, and database errors that are really refusals."""

import asyncio
import contextvars
import copy
import logging
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Executor
from contextlib import contextmanager
from typing import TypeVar

from django.db import IntegrityError, InterfaceError, OperationalError, connection, transaction

from kimo.core.errors import DatabaseUnavailable, KimoError, Unavailable

T = TypeVar("T")
DATABASE_ERRORS = (OperationalError, InterfaceError)

log = logging.getLogger(__name__)


def release_connection() -> None:
    """Hand this thread's connection back to the pool."""
    if not connection.in_atomic_block:
        connection.close()


@contextmanager
def connection_scope() -> Iterator[None]:
    try:
        yield
    except DATABASE_ERRORS as error:
        raise DatabaseUnavailable from error
    finally:
        release_connection()


@contextmanager
def suppress_outages(work: str) -> Iterator[None]:
    """Run the block in a connection scope, and only log an outage. The rows stay due, so `work` is retried."""
    try:
        with connection_scope():
            yield
    except Unavailable as outage:
        log.warning("%s must wait: %s", work, outage)


@contextmanager
def log_errors(work: str) -> Iterator[None]:
    """Log whatever the block raises, so that one part of a loop cannot keep the others from running."""
    try:
        with suppress_outages(work):
            yield
    except Exception:
        log.exception("%s failed", work)


async def in_thread(executor: Executor | None, work: Callable[..., T], *args: object) -> T:
    loop, context = asyncio.get_running_loop(), contextvars.copy_context()  # It has the request's id.
    return await loop.run_in_executor(executor, context.run, connection_scope()(work), *args)


def violated_constraint(error: IntegrityError) -> str:
    return getattr(getattr(error.__cause__, "diag", None), "constraint_name", "")


@contextmanager
def translate_unique_violations(refusals: Mapping[str, KimoError]) -> Iterator[None]:
    """A transaction in which a broken unique constraint, by its name, becomes a refusal."""
    try:
        with transaction.atomic():
            yield
    except IntegrityError as error:
        if refusal := refusals.get(violated_constraint(error)):
            raise copy.copy(refusal) from None
        raise
