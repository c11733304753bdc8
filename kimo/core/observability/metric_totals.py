"""Running totals for the metrics. They are in Redis, so that all processes add to the same ones.

An emptied Redis resets them to zero, which Prometheus expects of any counter.
"""

from collections import defaultdict
from collections.abc import Mapping

from kimo.core import best_effort, redis

KEY = "kimo:tallies"

Name = tuple[str, ...]


def add(amounts: Mapping[Name, float]) -> None:
    """Add to the totals in one transaction, so that a histogram's parts agree. A Redis error is ignored."""
    best_effort.run_pipeline(
        lambda redis: [redis.hincrbyfloat(KEY, " ".join(name), amount) for name, amount in amounts.items()]
    )


def read() -> Mapping[Name, float]:
    """Return all totals by name, with 0 for a name that has none. Raises RedisError."""
    stored = redis.client().hgetall(KEY)
    return defaultdict(float, {tuple(str(name).split()): float(total) for name, total in stored.items()})
