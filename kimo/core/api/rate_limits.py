"""Rate limits for the API, counted in Redis for all replicas. Without Redis, every call goes through.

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
COUNT_SCRIPT = """
local used = redis.call("INCR", KEYS[1])
if used == 1 then redis.call("PEXPIRE", KEYS[1], ARGV[1]) end
return {used, redis.call("PTTL", KEYS[1])}
"""


def count_call(key_id: str) -> None:
    """Count a call by an API key. Raises RateLimited if the key is over KIMO_KEY_RATE."""
    _count(KEY, key_id, settings.KEY_RATE, "This key has made more than {} calls in {:g} s.")


def count_failure(request: HttpRequest) -> None:
    """Count a failed authentication. Raises RateLimited if the address is over KIMO_FAILURE_RATE.

    Only failures are limited, since many clients may share an address and one must not lock out the rest.
    """
    message = "This address has failed to authenticate more than {} times in {:g} s."
    _count(ADDRESS, client_address(request), settings.FAILURE_RATE, message)


def _count(limit: str, client: str, rate: tuple[int, float] | None, message: str) -> None:
    """Count a call in a fixed window that opens with its first call. Raises RateLimited if over `rate`."""
    if not rate:
        return
    (max_calls, window_s), name = rate, f"kimo:rate:{limit}:{client}"
    replies = best_effort.run_pipeline(
        lambda redis: redis.eval(COUNT_SCRIPT, 1, name, round(window_s * 1000))
    )
    used, left_ms = replies[0] if replies else (0, 0)
    if used > max_calls:
        metric_totals.add({("limited", limit): 1})
        raise RateLimited(message.format(*rate), max(math.ceil(left_ms / 1000), 1))
