"""Clients for Redis, which holds timers, queues and notifications. It may hang, so calls time out soon."""

from functools import cache
from typing import Any

import redis
import redis.asyncio
from django.conf import settings
from redis.backoff import NoBackoff

TIMEOUT_S = 1


@cache
def client() -> redis.Redis:
    """Return this process's shared Redis client."""
    # One retry replaces a pooled connection that died, or whose server has become a replica.
    retry = redis.retry.Retry(NoBackoff(), 1, (redis.ConnectionError, redis.ReadOnlyError))
    return redis.Redis.from_url(settings.REDIS_URL, retry=retry, **_options())


def is_reachable() -> bool:
    try:
        return bool(client().ping())
    except redis.RedisError:
        return False


def async_client() -> redis.asyncio.Redis:
    """Return a new asyncio Redis client, which does not retry."""
    retry = redis.asyncio.retry.Retry(NoBackoff(), 0)
    return redis.asyncio.Redis.from_url(settings.REDIS_URL, retry=retry, **_options())


def _options() -> dict[str, Any]:
    return {"decode_responses": True, "socket_timeout": TIMEOUT_S, "socket_connect_timeout": TIMEOUT_S}
