"""The metrics that apps yield, and those of Kimo's core.

Each covers the whole installation and is read on demand, so every replica of web gives the same values. No
query gets slower as history grows.
"""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from django.apps import apps
from django.db import connection, transaction
from django.db.models import Min
from django.utils import timezone

from kimo.console import problems
from kimo.core import redis
from kimo.core.api import rate_limits
from kimo.core.db.state_machine import StateMachine
from kimo.core.observability import heartbeats, metric_totals
from kimo.core.scheduling import controllers, deadlines, queues
from kimo.ops import hooks
from kimo.ops.diagnostics import PROCESSES

QUERY_TIMEOUT = "3s"

Totals = Mapping[metric_totals.Name, float]


class Metric(NamedTuple):
    name: str
    help: str
    labels: str
    """The names of its labels, with spaces between them."""
    samples: Iterable[tuple[Any, ...]]
    """Each is the labels' values and then a number, or for a histogram a pair of its buckets and its sum."""
    type: str = "gauge"


def from_database() -> Iterator[Metric]:
    """Yield the metrics that are read from PostgreSQL, in one transaction with a statement timeout."""
    with transaction.atomic(), connection.cursor() as cursor:
        cursor.execute(f"SET LOCAL statement_timeout = '{QUERY_TIMEOUT}'")
        yield Metric("troubles", "What the console says needs attention.", "kind", problems.count_all())
        yield Metric("overdue_seconds", "How late the latest work is that rows ask for.", "kind", _overdue())
        for hook in hooks.find("database_metrics"):
            yield from hook()


def from_redis() -> Iterator[Metric]:
    """Yield the metrics that are read from Redis. Raises RedisError if it cannot be reached."""
    totals = metric_totals.read()
    for hook in hooks.find("redis_metrics"):
        yield from hook(totals)
    # Transitions that have not happened yet are given as 0, or Prometheus would miss the first of each.
    changes = [
        (kind, state, totals["changes", kind, state])
        for model in apps.get_models()
        if issubclass(model, StateMachine) and (kind := str(model._meta.model_name))
        for state in model.State.values  # type: ignore[attr-defined]
    ]
    yield Metric("changes", "Transitions into each state.", "kind state", changes, "counter")
    limited = [(limit, totals["limited", limit]) for limit in (rate_limits.KEY, rate_limits.ADDRESS)]
    yield Metric("rate_limited", "Calls that a rate limit has refused.", "limit", limited, "counter")
    lags = [(process, queues.lag_s(queue)) for process, queue in queues.QUEUES.items()]
    yield Metric("queue_lag_seconds", "How long its oldest task has been waiting.", "queue", lags)
    alive = [(name, heartbeats.is_beating(heartbeat)) for name, (heartbeat, _) in PROCESSES.items()]
    yield Metric("process_up", "Whether at least one copy is at work.", "process", alive)
    watch_age = [(heartbeats.watch_age_s(),)]
    yield Metric("watch_age_seconds", "Since a watcher heard from the runtime.", "", watch_age)
    redis.client().ping()  # A heartbeat that could not be read looks like one that has stopped.


def _overdue() -> Iterator[tuple[str, float]]:
    """Yield the name of each controller whose rows have a `due_at`, and how late its latest row is."""
    for name, controller in controllers.registry.items():
        if controller.rows is not None and hasattr(controller.rows.model, "due_at"):
            earliest, now = deadlines.due(controller.rows).aggregate(at=Min("due_at"))["at"], timezone.now()
            yield name, (now - (earliest or now)).total_seconds()
