"""Calls to Redis that the caller can do without. One that hangs must not cost each of them a time-out."""

import time
from collections.abc import Callable
from typing import Any

from redis import RedisError
from redis import TimeoutError as RedisTimeout
from redis.client import Pipeline

from kimo.core import redis

REST_S = 5

resting_until = 0.0


def together(commands: Callable[[Pipeline], object]) -> list[Any] | None:
    """Their answers, from one transaction."""
    global resting_until
    if time.monotonic() < resting_until:
        return None
    try:
        with redis.client().pipeline() as pipeline:
            commands(pipeline)
            return pipeline.execute()
    except RedisError as error:
        if isinstance(error, RedisTimeout):
            resting_until = time.monotonic() + REST_S
        return None
