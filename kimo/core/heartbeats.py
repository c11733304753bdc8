"""Background processes say that they work by keeping a key alive."""

import time
from contextlib import suppress

from redis import RedisError

from kimo.core import redis

TICK = "tick"
WATCH = "watch"
WORKER = "worker"
COURIER = "courier"
PORTER = "porter"
LIFETIME_S = 4


def beat(name: str) -> None:
    with suppress(RedisError):
        redis.client().set(f"kimo:heartbeat:{name}", 1, ex=LIFETIME_S)


def keep_beating(name: str) -> None:
    while True:
        beat(name)
        time.sleep(1)


def is_beating(name: str) -> bool:
    try:
        return bool(redis.client().exists(f"kimo:heartbeat:{name}"))
    except RedisError:
        return False
