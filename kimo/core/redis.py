"""Redis holds timers, queues and wake-ups. It may be slow or lost, so calls give up soon."""

from functools import cache

import redis
import redis.asyncio
from django.conf import settings
from redis.backoff import NoBackoff

TIMEOUT_S = 1


@cache
def client() -> redis.Redis:
    return redis.Redis.from_url(
        settings.REDIS_URL,
        decode_responses=True,
        socket_timeout=TIMEOUT_S,
        socket_connect_timeout=TIMEOUT_S,
        # One more try replaces a pooled connection that died, or whose server has become a replica.
        retry=redis.retry.Retry(NoBackoff(), 1, (redis.ConnectionError, redis.ReadOnlyError)),
    )


def answers() -> bool:
    try:
        return bool(client().ping())
    except redis.RedisError:
        return False


def async_client() -> redis.asyncio.Redis:
    return redis.asyncio.Redis.from_url(
        settings.REDIS_URL,
        decode_responses=True,
        socket_timeout=TIMEOUT_S,
        socket_connect_timeout=TIMEOUT_S,
        retry=redis.asyncio.retry.Retry(NoBackoff(), 0),
    )
