"""Sums of usage. A row may span days, so PostgreSQL cuts it to the days and times that are asked about."""

from collections.abc import Collection, Sequence
from datetime import UTC, datetime
from decimal import Decimal
from typing import Any

from django.db import connection
from django.db.models import F, QuerySet, Sum

from billing import months
from billing.models import Usage
from kimo.core.errors import TooLarge

GROUPS = {
    "organization": "organization_id",
    "project": "project_id",
    "subject": "subject",
    "meter": "meter",
    "day": "day::date",
}
MOST_GROUPS = 10_000
ALWAYS = datetime(1970, 1, 1, tzinfo=UTC), datetime(9000, 1, 1, tzinfo=UTC)

SUMS = """
WITH asked AS (SELECT *, greatest(started_at, %s) AS since, least(ended_at, %s) AS until FROM ({rows}) usage),
parts AS ({parts})
SELECT {groups}, sum(part), sum(part * unit_price)
FROM parts, LATERAL (
    SELECT CASE WHEN (a, b) = (started_at, ended_at) THEN quantity
    ELSE quantity * extract(epoch FROM b - a)::numeric / extract(epoch FROM ended_at - started_at)::numeric
    END
) share (part)
WHERE a < b GROUP BY {groups} ORDER BY {groups} LIMIT %s
"""
WHOLE = "SELECT *, since AS a, until AS b FROM asked"
BY_DAY = """
SELECT *, greatest(since, day) AS a, least(until, day + interval '1 day') AS b
FROM asked, generate_series(date_trunc('day', since), until, interval '1 day') day
"""


def summarize(
    rows: QuerySet[Usage], by: Sequence[str], start: datetime | None = None, end: datetime | None = None
) -> list[dict[str, Any]]:
    """Each group with its `amount`, and its `quantity` if all of it has one unit."""
    start, end = start or ALWAYS[0], end or ALWAYS[1]
    # No row spans two months, which lets an index find them.
    within = rows.filter(started_at__gte=months.start_of(start), started_at__lt=end, ended_at__gt=start)
    selection, parameters = within.query.sql_with_params()
    groups, parts = ", ".join(GROUPS[name] for name in by), BY_DAY if "day" in by else WHOLE
    with connection.cursor() as cursor:
        sql = SUMS.format(rows=selection, parts=parts, groups=groups)
        cursor.execute(sql, [start, end, *parameters, MOST_GROUPS + 1])
        sums = cursor.fetchall()
    if len(sums) > MOST_GROUPS:
        raise TooLarge(
            f"That makes more than {MOST_GROUPS:,} groups. Ask for a shorter time, or fewer groups."
        )
    return [
        {
            **dict(zip(by, keys, strict=True)),
            "quantity": quantity if "meter" in by else None,
            "amount": amount,
        }
        for *keys, quantity, amount in sums
    ]


def costs(subjects: Collection[str]) -> dict[str, Decimal]:
    """Of each, in all its life."""
    rows = Usage.objects.filter(subject__in=subjects).values_list("subject")
    return dict.fromkeys(subjects, Decimal(0)) | dict(
        rows.annotate(cost=Sum(F("quantity") * F("unit_price")))
    )
