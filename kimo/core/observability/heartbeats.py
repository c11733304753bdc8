"""Background processes say that they work by keeping a key alive."""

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
# Its age is read from the time that it has left, so that no two machines' clocks need agree.
WATCHED, WATCHED_FOR_MS = "kimo:watched", 7 * 86400 * 1000


def beat(name: str) -> None:
    with suppress(RedisError):
        redis.client().set(f"kimo:heartbeat:{name}", 1, ex=LIFETIME_S)


def is_beating(name: str) -> bool:
    try:
        return bool(redis.client().exists(f"kimo:heartbeat:{name}"))
    except RedisError:
        return False


def note_watch(age_s: float) -> None:
    with suppress(RedisError):
        redis.client().set(WATCHED, 1, px=WATCHED_FOR_MS - round(age_s * 1000))


def watch_age_s() -> float:
    left_ms = redis.client().pttl(WATCHED)
    return (WATCHED_FOR_MS - left_ms) / 1000 if left_ms > 0 else math.inf
