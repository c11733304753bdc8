"""Calls to Redis that the caller can do without. After one times out, the next are skipped for a while."""

import time
from collections.abc import Callable
from typing import Any

from redis import RedisError
from redis import TimeoutError as RedisTimeout
from redis.client import Pipeline

from kimo.core import redis

SKIP_AFTER_TIMEOUT_S = 5

skip_until = 0.0


def run_pipeline(commands: Callable[[Pipeline], object]) -> list[Any] | None:
    """Run what `commands` adds to a pipeline as one transaction. Returns the replies, or None on failure."""
    global skip_until
    if time.monotonic() < skip_until:
        return None
    try:
        with redis.client().pipeline() as pipeline:
            commands(pipeline)
            return pipeline.execute()
    except RedisError as error:
        if isinstance(error, RedisTimeout):
            skip_until = time.monotonic() + SKIP_AFTER_TIMEOUT_S
        return None
