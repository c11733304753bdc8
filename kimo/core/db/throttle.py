"""Limits on how often something is attempted. They are rows, so they hold without Redis."""

import math
from collections.abc import Iterable
from datetime import timedelta
from typing import NamedTuple

from django.db import connection, transaction
from django.db.models import F
from django.utils import timezone

from kimo.core import crypto
from kimo.core.errors import QuotaExceeded
from kimo.core.models import ThrottleCounter

COUNT_SQL = """
INSERT INTO core_tries AS tries (digest, used, lapses_at) VALUES (%(digest)s, 1, %(lapses_at)s)
ON CONFLICT (digest) DO UPDATE SET
    used = CASE WHEN tries.lapses_at > %(now)s THEN tries.used + 1 ELSE 1 END,
    lapses_at = CASE WHEN tries.lapses_at > %(now)s THEN tries.lapses_at ELSE %(lapses_at)s END
RETURNING used, lapses_at
"""


class Limit(NamedTuple):
    name: str
    """Only its hash is stored, since people sometimes type their password as their username."""
    max_attempts: int
    window: timedelta
    """It opens with the first attempt."""


class Throttled(QuotaExceeded):
    def __init__(self, wait: timedelta) -> None:
        self.retry_after_s = math.ceil(wait.total_seconds())
        minutes = math.ceil(self.retry_after_s / 60)
        super().__init__(f"Too many attempts. Try again in {minutes} minute{'s' * (minutes > 1)}.")


def count_attempt(limits: Iterable[Limit]) -> None:
    """Count an attempt against all of the limits, or raise Throttled and count it against none."""
    now = timezone.now()
    with transaction.atomic(), connection.cursor() as cursor:
        for name, max_attempts, window in limits:
            cursor.execute(COUNT_SQL, {"digest": crypto.digest(name), "now": now, "lapses_at": now + window})
            used, lapses_at = cursor.fetchone()
            if used > max_attempts:
                raise Throttled(lapses_at - now)


def refund_attempt(limits: Iterable[Limit]) -> None:
    """Take one attempt off each limit's count, so that a successful attempt does not count."""
    for limit in limits:
        ThrottleCounter.objects.filter(pk=crypto.digest(limit.name), used__gt=0).update(used=F("used") - 1)
