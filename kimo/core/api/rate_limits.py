"""Limits on the rate of API calls, counted in Redis for all copies. Without Redis, every call goes through.

Logins must stay limited even then, so `throttle` counts those in the database.
"""

import math

from django.conf import settings
from django.http import HttpRequest

from kimo.core import best_effort
from kimo.core.api.client_addresses import client_address
from kimo.core.errors import RateLimited
from kimo.core.observability import metric_totals

KEY, ADDRESS = "key", "address"
COUNT = """
local used = redis.call("INCR", KEYS[1])
if used == 1 then redis.call("PEXPIRE", KEYS[1], ARGV[1]) end
return {used, redis.call("PTTL", KEYS[1])}
"""


def count_call(key_id: str) -> None:
    _count(KEY, key_id, settings.KEY_RATE, "This key has made more than {} calls in {:g} s.")


def count_failure(request: HttpRequest) -> None:
    """Only failures are refused: many share an address, and one of them must not shut out the rest."""
    complaint = "This address has failed to authenticate more than {} times in {:g} s."
    _count(ADDRESS, client_address(request), settings.FAILURE_RATE, complaint)


def _count(limit: str, whose: str, rate: tuple[int, float] | None, complaint: str) -> None:
    """A window opens with its first call."""
    if not rate:
        return
    (most, window_s), name = rate, f"kimo:rate:{limit}:{whose}"
    answers = best_effort.together(lambda redis: redis.eval(COUNT, 1, name, round(window_s * 1000)))
    used, left_ms = answers[0] if answers else (0, 0)
    if used > most:
        metric_totals.add({("limited", limit): 1})
        raise RateLimited(complaint.format(*rate), max(math.ceil(left_ms / 1000), 1))
