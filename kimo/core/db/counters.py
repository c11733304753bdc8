"""Limits that hold under any race. Call these in the transaction that starts or ends what is counted."""

from django.db import connection
from django.db.models import F

from kimo.core.models import Counter

TAKE = """
INSERT INTO core_counter AS counter (name, used) VALUES (%(name)s, 1)
ON CONFLICT (name) DO UPDATE SET used = counter.used + 1
WHERE %(limit)s::integer IS NULL OR counter.used < %(limit)s
"""
HOLD = """
INSERT INTO core_counter AS counter (name, used) VALUES (%s, 0)
ON CONFLICT (name) DO UPDATE SET used = counter.used
"""


def increment(name: str, limit: int | None) -> bool:
    """It counts even with no limit, since one may be set later."""
    if limit == 0:
        return False
    with connection.cursor() as cursor:
        cursor.execute(TAKE, {"name": name, "limit": limit})
        return cursor.rowcount == 1


def decrement(name: str) -> None:
    Counter.objects.filter(name=name).update(used=F("used") - 1)


def next_number(name: str) -> int:
    """From 1 on. Unlike a sequence, it leaves no gap when its transaction is undone."""
    increment(name, None)
    return Counter.objects.get(name=name).used


def lock(name: str) -> None:
    """Until this transaction ends, any other that asks for the same name waits."""
    with connection.cursor() as cursor:
        cursor.execute(HOLD, [name])
