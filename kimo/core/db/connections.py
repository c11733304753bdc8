"""Connections outside the request cycle, and database errors that are really refusals."""

import asyncio
import contextvars
import copy
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Executor
from contextlib import contextmanager
from typing import TypeVar

from django.db import IntegrityError, InterfaceError, OperationalError, connection, transaction

from kimo.core.errors import DatabaseUnavailable, KimoError

T = TypeVar("T")
OUTAGE = (OperationalError, InterfaceError)


def release_connection() -> None:
    """Hand this thread's connection back to the pool."""
    if not connection.in_atomic_block:
        connection.close()


@contextmanager
def unit_of_work() -> Iterator[None]:
    try:
        yield
    except OUTAGE as error:
        raise DatabaseUnavailable from error
    finally:
        release_connection()


async def in_thread(executor: Executor | None, work: Callable[..., T], *args: object) -> T:
    loop, context = asyncio.get_running_loop(), contextvars.copy_context()  # It has the request's id.
    return await loop.run_in_executor(executor, context.run, unit_of_work()(work), *args)


def broken_constraint(error: IntegrityError) -> str:
    return getattr(getattr(error.__cause__, "diag", None), "constraint_name", "")


@contextmanager
def refusing_duplicates(refusals: Mapping[str, KimoError]) -> Iterator[None]:
    """A transaction in which a broken unique constraint, by its name, becomes a refusal."""
    try:
        with transaction.atomic():
            yield
    except IntegrityError as error:
        if refusal := refusals.get(broken_constraint(error)):
            raise copy.copy(refusal) from None
        raise
