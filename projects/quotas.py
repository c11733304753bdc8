"""Quotas: how much an organization, and each of its projects, may run and store at once.

What is in use is counted from the rows each time, so there is no total that could drift from them.
"""

import math
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from functools import cache, partial
from typing import Any, NamedTuple

from django.db import connection
from django.db.models import BigIntegerField, Expression, F, QuerySet, TextField, Value
from django.db.models.expressions import Combinable
from django.db.models.functions import Cast, Collate

from kimo.core.db import counters
from kimo.core.errors import QuotaExceeded
from projects.models import Organization, Project

GIB, MIB = 2**30, 2**20
COMPUTE = ("workloads", "cpu", "memory_mib")
STORAGE = ("storage_gib",)
# Runs and uploads are too frequent to count storage for each, so a passed check holds this long.
STORAGE_CHECK_HOLDS_S = 1
ANY_ORGANIZATION = "org-placeholder"

Quota = Mapping[str, float | None]


class QuotaUse(NamedTuple):
    """An amount of each thing that a quota limits."""

    workloads: int = 0
    cpu: float = 0
    memory_mib: int = 0
    storage_gib: float = 0

    @classmethod
    def total(cls, uses: Collection["QuotaUse"]) -> "QuotaUse":
        # Rounding keeps ten times 0.1 CPU within a quota of 1.
        return cls(*(round(sum(amounts), 9) for amounts in zip(*uses, strict=True)))


class Consumer(NamedTuple):
    """Rows that use a quota. An app adds one to `consumers` for each sort of them."""

    rows: QuerySet
    amount: Expression
    """Aggregates a group of the rows to a whole number, such as their count or their bytes."""
    to_use: Callable[[str, int], QuotaUse] = lambda group, size_bytes: QuotaUse(storage_gib=size_bytes / GIB)
    """Takes a value of `group` and that group's amount."""
    group: Combinable = Value("")
    organization: str = "organization"
    project: Combinable = F("project")


class OverQuota(QuotaExceeded):
    def __init__(self, whose: str, name: str, limit: float, needed: float) -> None:
        fix = "Delete something" if name in STORAGE else "Stop something"
        who = "staff" if whose == "organization" else "an owner"
        problem = (
            f"The {whose}'s quota of {name} is {limit:.12g}, and this needs {round(needed, 4):.12g} in all"
        )
        super().__init__(f"{problem}. {fix}, or ask {who} to raise it.")
        self.whose, self.name, self.limit = whose, name, limit

    @property
    def body(self) -> dict[str, Any]:
        met = {"of": self.whose, "name": self.name, "limit": self.limit}
        return {"error": super().body["error"] | {"quota": met}}


consumers: list[Consumer] = []
_storage_checked_at: dict[str, float] = {}


def merge(quota: Quota, changes: Quota | None) -> dict[str, float]:
    """Return the quota with these limits changed. None removes one limit, or as `changes` all of them."""
    merged = {} if changes is None else {**quota, **changes}
    return {name: limit for name, limit in merged.items() if limit is not None}


def enforce(organization_id: str, project_id: str | None, names: Collection[str] = QuotaUse._fields) -> None:
    """Raise OverQuota if the organization or the project now uses more of any of `names` than it may.

    Call it last in the transaction that adds to their use, which the error then rolls back. It takes a lock
    until the commit, so that of two racing transactions the second counts what the first has added.
    """
    assert connection.in_atomic_block
    if limits := _read_limits(organization_id, project_id, names):
        counters.lock(f"quota/{organization_id}")
        _compare(organization_id, project_id, limits)


def check(
    organization_id: str, project_id: str | None, names: Collection[str], more: QuotaUse | None = None
) -> None:
    """Raise OverQuota if what is in use, with `more`, exceeds any of `names`. This takes no lock."""
    if limits := _read_limits(organization_id, project_id, names):
        _compare(organization_id, project_id, limits, more)


def check_storage(organization_id: str, project_id: str) -> None:
    """Raise OverQuota if the organization or the project stores more than it may, unless just checked."""
    now = time.monotonic()
    if now - _storage_checked_at.get(project_id, -math.inf) > STORAGE_CHECK_HOLDS_S:
        check(organization_id, project_id, STORAGE)
        _storage_checked_at[project_id] = now


def count(organization_id: str) -> dict[str | None, QuotaUse]:
    """Return what each of the organization's projects uses by its id, and under None what all of it uses."""
    sql, parameters = _build_query()
    with connection.cursor() as cursor:
        cursor.execute(sql, [organization_id if each == ANY_ORGANIZATION else each for each in parameters])
        groups = cursor.fetchall()
    uses: dict[str | None, list[QuotaUse]] = defaultdict(list)
    for index, project_id, group, amount in groups:
        use = consumers[index].to_use(group, amount or 0)
        for key in {None, project_id}:
            uses[key].append(use)
    return defaultdict(QuotaUse, {key: QuotaUse.total(each) for key, each in uses.items()})


def count_for(tenancy: Organization | Project) -> QuotaUse:
    """Return what the organization or the project uses."""
    return (
        count(tenancy.organization_id)[tenancy.pk]
        if isinstance(tenancy, Project)
        else count(tenancy.pk)[None]
    )


def _read_limits(
    organization_id: str, project_id: str | None, names: Collection[str]
) -> list[tuple[str, str, float]]:
    """Return "project" or "organization", the name and the value of each limit that is set among `names`."""
    if project_id:
        pair = Project.objects.values_list("quota", "organization__quota").get(pk=project_id)
    else:
        pair = {}, Organization.objects.values_list("quota", flat=True).get(pk=organization_id)
    by_whose = zip(("project", "organization"), pair, strict=True)
    return [(whose, name, quota[name]) for whose, quota in by_whose for name in names if name in quota]


def _compare(
    organization_id: str,
    project_id: str | None,
    limits: list[tuple[str, str, float]],
    more: QuotaUse | None = None,
) -> None:
    """Count what is in use, add `more`, and raise OverQuota for the first limit that this exceeds."""
    uses = count(organization_id)
    for whose, name, limit in limits:
        needed = QuotaUse.total([uses[project_id if whose == "project" else None], more or QuotaUse()])
        if (used := getattr(needed, name)) > limit:
            raise OverQuota(whose, name, limit, used)


@cache
def _build_query() -> tuple[str, list[Any]]:
    """Return one query, for ANY_ORGANIZATION, of each consumer's index, project, group and amount.

    It is built once, since Django would take longer to build it than PostgreSQL takes to run it.
    """
    parts = []
    for index, each in enumerate(consumers):
        as_text = partial(Cast, output_field=TextField())
        rows = each.rows.filter(**{each.organization: ANY_ORGANIZATION}).order_by()
        groups = rows.values(
            consumer=Value(index),
            of=Collate(as_text(each.project), "C"),
            size=Collate(as_text(each.group), "C"),
        )
        parts.append(groups.annotate(amount=Cast(each.amount, BigIntegerField())))
    # Django has no public way to get a query's SQL. tests/kimo/test_private_apis.py pins this.
    sql, parameters = parts[0].union(*parts[1:], all=True).query.sql_with_params()
    return sql, list(parameters)
