"""Running totals for the metrics. They are in Redis, so all copies of all processes add to the same ones.

An emptied Redis sets them back to nothing, which Prometheus expects of any counter.
"""

from collections import defaultdict
from collections.abc import Mapping

from kimo.core import best_effort, redis

KEY = "kimo:tallies"

Name = tuple[str, ...]


def add(amounts: Mapping[Name, float]) -> None:
    """All or none, so that the parts of a histogram agree."""
    best_effort.together(
        lambda redis: [redis.hincrbyfloat(KEY, " ".join(name), amount) for name, amount in amounts.items()]
    )


def read() -> Mapping[Name, float]:
    stored = redis.client().hgetall(KEY)
    return defaultdict(float, {tuple(str(name).split()): float(total) for name, total in stored.items()})
