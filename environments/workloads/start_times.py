"""How long starts take, as a histogram."""

from collections.abc import Iterator, Mapping
from datetime import datetime
from functools import partial
from itertools import accumulate
from typing import Any

from django.db import transaction

from environments.workloads import kinds
from environments.workloads.models import Workload
from kimo.core.models import Change
from kimo.core.observability import metric_totals

BOUNDS_S = (0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0, 60.0, 120.0, 300.0)
BUCKETS = (*map(str, BOUNDS_S), "+Inf")


def record(instance: Workload, change: Change, since: datetime) -> None:
    """Count a start's duration if the change enters a billed state. Only a first start can be warm."""
    if change.target in instance.billed_states and change.source not in instance.billed_states:
        is_first = instance.generation == 1
        start, asked_at = (instance.start, instance.created_at) if is_first else ("cold", since)
        seconds = max((change.at - asked_at).total_seconds(), 0)
        bucket = next(bound for bound in BUCKETS if seconds <= float(bound))
        amounts = {("starts", instance.kind, start, bucket): 1, ("starts", instance.kind, start): seconds}
        transaction.on_commit(partial(metric_totals.add, amounts))


def histograms(totals: Mapping[metric_totals.Name, float]) -> Iterator[tuple[str, str, Any]]:
    """Yield (kind, "cold" or "warm", (cumulative count for each bucket, sum of seconds)) for each pair."""
    for kind in sorted(kinds.registry):
        for start in ("cold", "warm"):
            counts = accumulate(totals["starts", kind, start, bound] for bound in BUCKETS)
            yield kind, start, (list(zip(BUCKETS, counts, strict=True)), totals["starts", kind, start])
