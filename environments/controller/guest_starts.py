"""Keeps execs that start a guest from piling up in a slow pod, where each would slow the others down.

An exec goes on in the pod after Kimo has stopped waiting for it. The claims are in Redis, and losing one only
costs an exec.
"""

import math
from contextlib import suppress

from redis import RedisError

from environments.runtime.pod import Pod
from environments.runtime.workloads import EXEC_TIMEOUT_S
from kimo.core import redis

# After an exec that had no result, the next one waits this many times as long as that one took.
BACKOFF_FACTOR = 3
# Longer than a reconcile that read its row before the start may take to come to its own attempt.
REMEMBER_SUCCESS_S = 60


def claim(pod: Pod) -> bool:
    """Return whether the caller may start the pod's guest, because no earlier attempt may be under way."""
    with suppress(RedisError):
        return bool(redis.client().set(_key(pod), 1, nx=True, ex=EXEC_TIMEOUT_S))
    return True


def back_off(pod: Pod, waited_s: float) -> None:
    """Keep the claim for a while after an attempt that had no result within `waited_s`."""
    with suppress(RedisError):
        redis.client().set(_key(pod), 1, px=math.ceil(1000 * BACKOFF_FACTOR * waited_s) + 1)


def has_succeeded(pod: Pod) -> bool:
    """Return whether an attempt has started the pod's guest lately, so that it probably answers."""
    with suppress(RedisError):
        return bool(redis.client().exists(f"{_key(pod)}:succeeded"))
    return False


def release(pod: Pod, *, succeeded: bool = False) -> None:
    """Give the claim up, after an attempt whose result is known."""
    with suppress(RedisError):
        if succeeded:
            redis.client().set(f"{_key(pod)}:succeeded", 1, ex=REMEMBER_SUCCESS_S)
        redis.client().delete(_key(pod))


def _key(pod: Pod) -> str:
    return f"kimo:guest-start:{pod.uid}:{pod.restarts}"
