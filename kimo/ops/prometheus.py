"""Renders the metrics in Prometheus's text format."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from django.db import DatabaseError, InterfaceError
from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from redis import RedisError

from kimo.ops import metrics
from kimo.ops.metrics import Metric

FAMILIES = {"gauge": GaugeMetricFamily, "counter": CounterMetricFamily, "histogram": HistogramMetricFamily}


class Scrape:
    """One reading of all metrics. Those of a server that does not answer are left out."""

    def __init__(self, *, try_database: bool) -> None:
        self.by_server = {
            "database": _read(metrics.from_database) if try_database else [],
            "redis": _read(metrics.from_redis),
        }

    def collect(self) -> Iterator[Any]:
        up = [(name, bool(families)) for name, families in self.by_server.items()]
        description = "Whether it answered. If not, its metrics are left out."
        yield _family(Metric("server_up", description, "server", up))
        for families in self.by_server.values():
            yield from families

    def text(self) -> bytes:
        return generate_latest(self)


def _read(source: Callable[[], Iterable[Metric]]) -> list[Any]:
    """Return the source's metrics as Prometheus families, or none if its server fails."""
    try:
        return list(map(_family, source()))
    except (DatabaseError, InterfaceError, RedisError):
        return []


def _family(metric: Metric) -> Any:
    """Return the metric as a Prometheus family. Samples with the same labels are added up."""
    family: Any = FAMILIES[metric.type](f"kimo_{metric.name}", metric.help, labels=metric.labels.split())
    sums: Counter[tuple[str, ...]] = Counter()
    for *labels, value in metric.samples:
        if metric.type == "histogram":
            family.add_metric(labels, *value)
        else:
            sums[tuple(map(str, labels))] += value
    for key, value in sums.items():
        family.add_metric(key, value)
    return family
