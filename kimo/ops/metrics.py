"""GET /metrics. Every figure is of the whole installation and is read when asked for, so any copy of web
gives the same. No query reads more as history grows.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from django.apps import apps
from django.contrib import admin
from django.db import DatabaseError, InterfaceError, connection, transaction
from django.db.models import Min
from django.utils import timezone
from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from redis import RedisError

from environments.nodes.models import LIVE, Node
from environments.pools.models import Spare, pools_with_levels
from environments.workloads import start_times
from environments.workloads.admin import WorkloadAdmin
from kimo.console.model_admins import ConsoleAdmin
from kimo.core import redis
from kimo.core.api import rate_limits
from kimo.core.db.state_machine import StateMachine
from kimo.core.models import Email
from kimo.core.observability import heartbeats, metric_totals
from kimo.core.scheduling import queues
from kimo.ops.diagnostics import PROCESSES
from projects.access import UserScope
from projects.webhooks.models import Delivery

EVERYTHING = UserScope("metrics", None, staff=True)
QUERY_TIMEOUT = "3s"

Samples = Iterable[tuple[Any, ...]]
"""Each is the values of its labels, and then its own."""


class Scrape:
    def __init__(self, *, try_database: bool) -> None:
        self.servers = {
            "database": _gathered(_from_database) if try_database else [],
            "redis": _gathered(_from_redis),
        }

    def collect(self) -> Iterator[Metric]:
        answered = [(name, bool(metrics)) for name, metrics in self.servers.items()]
        yield _gauge(
            "server_up", "Whether it answered. If not, its metrics are left out.", "server", answered
        )
        for metrics in self.servers.values():
            yield from metrics

    def text(self) -> bytes:
        return generate_latest(self)


def _gathered(source: Callable[[], Iterable[Metric]]) -> list[Metric]:
    try:
        return list(source())
    except (DatabaseError, InterfaceError, RedisError):
        return []


def _from_database() -> Iterator[Metric]:
    pages = [each for each in admin.site._registry.values() if isinstance(each, ConsoleAdmin)]
    with transaction.atomic(), connection.cursor() as cursor:
        cursor.execute(f"SET LOCAL statement_timeout = '{QUERY_TIMEOUT}'")
        states = [
            (page.model.kind, state, count)
            for page in pages
            if isinstance(page, WorkloadAdmin)
            for state, count in page.count_live(EVERYTHING).items()
        ]
        yield _gauge("workloads", "In each state that is not final.", "kind state", states)
        troubles = [
            (page.opts.model_name, page.rows(EVERYTHING).filter(page.trouble()).count())
            for page in pages
            if page.trouble
        ]
        yield _gauge("troubles", "What the console says needs attention.", "kind", troubles)
        yield _gauge("overdue_seconds", "How late the latest work is that rows ask for.", "kind", _overdue())
        yield from _pools()
        yield from _nodes()
        pending = Delivery.objects.filter(state=Delivery.State.PENDING).count()
        yield _gauge("deliveries_pending", "Webhook deliveries that have not ended.", "", [(pending,)])
        yield _gauge("emails_pending", "Messages that have yet to be sent.", "", [(Email.objects.count(),)])


def _overdue() -> Samples:
    now = timezone.now()
    for model in apps.get_models():
        if hasattr(model, "due_at"):
            rows = model._default_manager.filter(due_at__lt=now)
            if model is Delivery:  # As its index has it.
                rows = rows.filter(state=Delivery.State.PENDING)
            earliest = rows.aggregate(at=Min("due_at"))["at"] or now
            yield model._meta.model_name, (now - earliest).total_seconds()


def _pools() -> Iterator[Metric]:
    """The versions of a template are added up, since an old one's pool lasts until its spares are gone."""
    pools = list(pools_with_levels().select_related("template"))
    labels, named = "organization template", [(p.template.organization_id, p.template.name, p) for p in pools]
    yield _gauge(
        "pool_size", "The spares that it should have.", labels, [(o, t, p.size) for o, t, p in named]
    )
    spares = [(o, t, state, getattr(p, state)) for o, t, p in named for state in Spare.State.values]
    yield _gauge("pool_spares", "The spares that it has.", f"{labels} state", spares)


def _nodes() -> Iterator[Metric]:
    nodes = list(Node.objects.filter(LIVE).values_list("name", "state", "meter_is_silent"))
    counts = [(state, 0) for state in Node.State.values if state != Node.State.RETIRED]
    yield _gauge("nodes", "In each state.", "state", counts + [(state, 1) for _, state, _ in nodes])
    silent = [(name, is_silent) for name, _, is_silent in nodes]
    yield _gauge("meter_silent", "1 while what runs there is not charged for.", "node", silent)


def _from_redis() -> Iterator[Metric]:
    totals = metric_totals.read()
    times = HistogramMetricFamily(
        "kimo_start_seconds", "From being asked for until running.", labels=["kind", "start"]
    )
    for labels, buckets, seconds in start_times.histograms(totals):
        times.add_metric(labels, buckets, seconds)
    yield times
    # With those that have not happened yet, or Prometheus would miss the first of each.
    changes = [
        (kind, state, totals["changes", kind, state])
        for model in apps.get_models()
        if issubclass(model, StateMachine) and (kind := str(model._meta.model_name))
        for state in model.State.values  # type: ignore[attr-defined]
    ]
    yield _counter("changes", "Arrivals in each state.", "kind state", changes)
    ended = [(state, count) for kind, state, count in changes if kind == "delivery" and state != "pending"]
    yield _counter("deliveries", "Webhook deliveries that have ended.", "outcome", ended)
    limited = [(limit, totals["limited", limit]) for limit in (rate_limits.KEY, rate_limits.ADDRESS)]
    yield _counter("rate_limited", "Calls that a rate limit has refused.", "limit", limited)
    lags = [(process, queues.lag_s(queue)) for queue, process in queues.QUEUES.items()]
    yield _gauge("queue_lag_seconds", "How long its oldest task has been waiting.", "queue", lags)
    alive = [(name, heartbeats.is_beating(heartbeat)) for name, (heartbeat, _) in PROCESSES.items()]
    yield _gauge("process_up", "Whether at least one copy is at work.", "process", alive)
    yield _gauge(
        "watch_age_seconds", "Since a watcher heard from the runtime.", "", [(heartbeats.watch_age_s(),)]
    )
    redis.client().ping()  # A heartbeat that could not be read passes for one that has stopped.


def _gauge(name: str, meaning: str, labels: str, samples: Samples) -> Metric:
    return _filled(GaugeMetricFamily(f"kimo_{name}", meaning, labels=labels.split()), samples)


def _counter(name: str, meaning: str, labels: str, samples: Samples) -> Metric:
    return _filled(CounterMetricFamily(f"kimo_{name}", meaning, labels=labels.split()), samples)


def _filled(metric: GaugeMetricFamily | CounterMetricFamily, samples: Samples) -> Metric:
    """Samples with the same labels are added up."""
    sums: dict[tuple[str, ...], float] = {}
    for *labels, value in samples:
        key = tuple(map(str, labels))
        sums[key] = sums.get(key, 0) + value
    for key, value in sums.items():
        metric.add_metric(key, value)
    return metric
