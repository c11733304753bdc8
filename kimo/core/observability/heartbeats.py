"""Each background process shows that it is working by renewing a short-lived key in Redis."""

import math
from contextlib import suppress

from redis import RedisError

from kimo.core import redis

TICK = "tick"
WATCH = "watch"
WORKER = "worker"
COURIER = "courier"
PORTER = "porter"
LIFETIME_S = 4
# The age of the pod watch is read from this key's TTL, so that no two machines' clocks need agree.
WATCH_AGE_KEY, WATCH_AGE_TTL_MS = "kimo:watched", 7 * 86400 * 1000


def beat(name: str) -> None:
    """Renew the named heartbeat for LIFETIME_S. A Redis error is ignored."""
    with suppress(RedisError):
        redis.client().set(f"kimo:heartbeat:{name}", 1, ex=LIFETIME_S)


def is_beating(name: str) -> bool:
    """Return whether the named heartbeat is current, or False if Redis cannot be reached."""
    try:
        return bool(redis.client().exists(f"kimo:heartbeat:{name}"))
    except RedisError:
        return False


def record_watch_age(age_s: float) -> None:
    """Record that a watcher last heard from the runtime `age_s` seconds ago. A Redis error is ignored."""
    with suppress(RedisError):
        redis.client().set(WATCH_AGE_KEY, 1, px=WATCH_AGE_TTL_MS - round(age_s * 1000))


def watch_age_s() -> float:
    """Return the seconds since a watcher last heard from the runtime, or infinity if that is unknown."""
    left_ms = redis.client().pttl(WATCH_AGE_KEY)
    return (WATCH_AGE_TTL_MS - left_ms) / 1000 if left_ms > 0 else math.inf
