"""Sums of usage and of credit. PostgreSQL prorates a usage row to the days and times that are asked for."""

from collections.abc import Collection, Sequence
from datetime import UTC, datetime
from decimal import Decimal
from typing import Any

from django.db import connection
from django.db.models import F, QuerySet, Sum

from billing import months
from billing.models import Credit, Invoice, Usage
from kimo.core.errors import TooLarge

GROUPS = {
    "organization": "organization_id",
    "project": "project_id",
    "subject": "shown_subject",
    "meter": "meter",
    "day": "day::date",
}
MAX_GROUPS = 10_000
# This stands for the personal workloads that the reader may not see, so that sums are still complete.
HIDDEN_SUBJECT = "personal"
ALL_TIME = datetime(1970, 1, 1, tzinfo=UTC), datetime(9000, 1, 1, tzinfo=UTC)

SUM_SQL = """
WITH asked AS (
    SELECT *, greatest(started_at, %s) AS since, least(ended_at, %s) AS until,
    CASE WHEN subject = ANY(%s::text[]) THEN %s ELSE subject END AS shown_subject FROM ({rows}) usage
),
parts AS ({parts})
SELECT {groups}, sum(part), sum(part * unit_price)
FROM parts, LATERAL (
    SELECT CASE WHEN (a, b) = (started_at, ended_at) THEN quantity
    ELSE quantity * extract(epoch FROM b - a)::numeric / extract(epoch FROM ended_at - started_at)::numeric
    END
) share (part)
WHERE a < b GROUP BY {groups} ORDER BY {groups} LIMIT %s
"""
UNSPLIT_SQL = "SELECT *, since AS a, until AS b FROM asked"
SPLIT_BY_DAY_SQL = """
SELECT *, greatest(since, day) AS a, least(until, day + interval '1 day') AS b
FROM asked, generate_series(date_trunc('day', since), until, interval '1 day') day
"""


def sum_usage(
    rows: QuerySet[Usage],
    by: Sequence[str],
    start: datetime | None = None,
    end: datetime | None = None,
    hidden_ids: Collection[str] = (),
) -> list[dict[str, Any]]:
    """Sum the usage between `start` and `end`, grouped `by` keys of GROUPS. Raises TooLarge for too many.

    Each result has its group's keys, an `amount`, and a `quantity` that is None unless grouped by meter.
    The subjects in `hidden_ids` are grouped as HIDDEN_SUBJECT.
    """
    start, end = start or ALL_TIME[0], end or ALL_TIME[1]
    # No row spans two months, so `started_at` has a lower bound that an index can use.
    within = rows.filter(started_at__gte=months.start_of(start), started_at__lt=end, ended_at__gt=start)
    selection, parameters = within.query.sql_with_params()
    groups = ", ".join(GROUPS[name] for name in by)
    parts = SPLIT_BY_DAY_SQL if "day" in by else UNSPLIT_SQL
    with connection.cursor() as cursor:
        sql = SUM_SQL.format(rows=selection, parts=parts, groups=groups)
        cursor.execute(sql, [start, end, list(hidden_ids), HIDDEN_SUBJECT, *parameters, MAX_GROUPS + 1])
        sums = cursor.fetchall()
    if len(sums) > MAX_GROUPS:
        raise TooLarge(f"The result has over {MAX_GROUPS:,} groups. Ask for a shorter time, or fewer groups.")
    return [
        dict(zip(by, keys, strict=True), quantity=quantity if "meter" in by else None, amount=amount)
        for *keys, quantity, amount in sums
    ]


def without_void(rows: QuerySet[Usage]) -> QuerySet[Usage]:
    """Return the usage that counts as spend, which that of a void invoice does not."""
    return rows.exclude(invoice__in=Invoice.objects.filter(state=Invoice.State.VOID))


def get_costs(subjects: Collection[str]) -> dict[str, Decimal]:
    """Return the cost of all usage so far of each of these workloads, snapshots or volumes, by id."""
    rows = without_void(Usage.objects.filter(subject__in=subjects)).values_list("subject")
    costs = rows.annotate(cost=Sum(F("quantity") * F("unit_price")))
    return dict.fromkeys(subjects, Decimal(0)) | dict(costs)


def get_credit_balance(organization_id: str) -> Decimal:
    entries = Credit.objects.filter(organization=organization_id)
    return entries.aggregate(total=Sum("amount", default=0))["total"]
