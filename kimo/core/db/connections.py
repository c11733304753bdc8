"""Database connections outside the request cycle, and the translation of database errors to KimoError."""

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
    """Return this thread's connection to the pool, unless a transaction is open."""
    if not connection.in_atomic_block:
        connection.close()


@contextmanager
def connection_scope() -> Iterator[None]:
    """Release the connection after the block, and raise a connection error as DatabaseUnavailable."""
    try:
        yield
    except DATABASE_ERRORS as error:
        raise DatabaseUnavailable from error
    finally:
        release_connection()


@contextmanager
def suppress_outages(work: str) -> Iterator[None]:
    """Run the block in a connection scope, and only log an outage. Rows stay due, so `work` is retried."""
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
    """Run `work` on the executor, in a connection scope and with the caller's log context."""
    loop, context = asyncio.get_running_loop(), contextvars.copy_context()
    return await loop.run_in_executor(executor, context.run, connection_scope()(work), *args)


def violated_constraint(error: IntegrityError) -> str:
    """Return the name of the constraint that the error reports, or "" if it has no diagnostics."""
    return getattr(getattr(error.__cause__, "diag", None), "constraint_name", "")


@contextmanager
def translate_unique_violations(errors: Mapping[str, KimoError]) -> Iterator[None]:
    """Run the block in a transaction, and raise the error that `errors` gives for a violated constraint."""
    try:
        with transaction.atomic():
            yield
    except IntegrityError as violation:
        if error := errors.get(violated_constraint(violation)):
            raise copy.copy(error) from None
        raise
