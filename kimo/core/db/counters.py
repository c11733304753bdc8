"""Counters whose limits hold under any race. Call these in the transaction that changes what is counted."""

from django.db import connection
from django.db.models import F

from kimo.core.models import Counter

INCREMENT_SQL = """
INSERT INTO core_counter AS counter (name, used) VALUES (%(name)s, 1)
ON CONFLICT (name) DO UPDATE SET used = counter.used + 1
WHERE %(limit)s::integer IS NULL OR counter.used < %(limit)s
"""
LOCK_SQL = """
INSERT INTO core_counter AS counter (name, used) VALUES (%s, 0)
ON CONFLICT (name) DO UPDATE SET used = counter.used
"""


def increment(name: str, limit: int | None) -> bool:
    """Add one and return True, or return False at the limit. It counts even when `limit` is None."""
    if limit == 0:
        return False
    with connection.cursor() as cursor:
        cursor.execute(INCREMENT_SQL, {"name": name, "limit": limit})
        return cursor.rowcount == 1


def decrement(name: str) -> None:
    Counter.objects.filter(name=name).update(used=F("used") - 1)


def next_number(name: str) -> int:
    """Return the counter's next number, from 1. Unlike a sequence, it leaves no gap after a rollback."""
    increment(name, None)
    return Counter.objects.get(name=name).used


def lock(name: str) -> None:
    """Lock the named counter until the transaction ends, creating it if necessary."""
    with connection.cursor() as cursor:
        cursor.execute(LOCK_SQL, [name])
