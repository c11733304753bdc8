"""Retention, metrics, restore and checks for all kinds of workload."""

from collections.abc import Iterator
from datetime import timedelta

from environments.runtime import current
from environments.workloads import kinds, start_times, survey
from environments.workloads.models import LoginLink, WorkloadLogin, count_live
from kimo.ops.metrics import Metric, Totals
from kimo.ops.restore import Restore
from kimo.ops.retention import Rule, older_than

RETENTION_RULES = [Rule(model, older_than("expires_at"), timedelta()) for model in (LoginLink, WorkloadLogin)]

diagnose = current.check_runtime


def database_metrics() -> Iterator[Metric]:
    registered = kinds.registry.values()
    counts = [(kind.name, *pair) for kind in registered for pair in count_live(kind.rows).items()]
    yield Metric("workloads", "In each state that is not final.", "kind state", counts)


def redis_metrics(totals: Totals) -> Iterator[Metric]:
    times = start_times.histograms(totals)
    yield Metric("start_seconds", "From being asked for until running.", "kind start", times, "histogram")


def after_restore(restore: Restore) -> None:
    """Wait for the runtime, which later hooks need, and delete logins, which may have been ended since."""
    survey.wait_for_runtime()
    WorkloadLogin.objects.all().delete()
