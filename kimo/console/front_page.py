"""The front page. It asks each admin for the rows that this person may see, and never asks the runtime.

Each query reads only what is live, or a fixed number of the latest rows.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from datetime import datetime, timedelta
from decimal import Decimal
from typing import Any, NamedTuple

from django.conf import settings
from django.db.models import Case, When
from django.http import HttpRequest
from django.urls import reverse
from django.utils import timezone
from redis import RedisError

from billing import months
from billing.models import Invoice, Spend
from environments.pools.models import Pool
from environments.workloads.admin import WorkloadAdmin
from kimo.console.display import pill
from kimo.console.filters import ATTENTION, StateFilter
from kimo.console.links import list_of, page_of
from kimo.console.model_admins import ConsoleAdmin
from kimo.core import money, redis
from kimo.core.observability import heartbeats
from projects.access import UserScope
from projects.models import Organization, Project

MOST_TROUBLES_OF_A_KIND = 4
MOST_WORKLOADS = 10
MOST_POOLS = 6
MOST_PROJECTS = 4
PLACES = ("organization", "project")
UNITS = (("d", 86400), ("h", 3600), ("min", 60), ("s", 1))
SILENCES = {
    heartbeats.WATCH: "The runtime or its watcher does not answer. What is shown here may be out of date.",
    heartbeats.TICK: "The worker or its clock does not answer, so nothing starts or stops.",
    heartbeats.COURIER: "The courier does not answer, so webhooks and email wait.",
    heartbeats.PORTER: "The porter does not answer, so builds and snapshots wait.",
}


class Row(NamedTuple):
    """An object, in a list of several kinds."""

    admin: Any
    instance: Any
    state: str
    detail: str = ""

    @property
    def page(self) -> str:
        return page_of(self.instance)

    @property
    def place(self) -> str:
        joined = self.admin.list_select_related or ()
        return " / ".join(str(getattr(self.instance, name)) for name in PLACES if name in joined)

    @property
    def pill(self) -> str:
        return pill(self.state)

    @property
    def since(self) -> datetime:
        return getattr(self.instance, "changed_at", self.instance.created_at)

    @property
    def age(self) -> str:
        seconds = max((timezone.now() - self.since).total_seconds(), 0)
        return next((f"{seconds // size:.0f} {unit}" for unit, size in UNITS if seconds >= size), "now")

    @property
    def button(self) -> str:
        return self.admin.open_button(self.instance)


def describe(request: HttpRequest, admins: Iterable[Any]) -> dict[str, Any]:
    by_model = {each.model: each for each in admins if isinstance(each, ConsoleAdmin)}
    seen = {admin: admin.reading_scope(request) for admin in by_model.values()}
    seen = {admin: scope for admin, scope in seen.items() if not scope.is_empty}
    in_order = sorted(
        (each for each in seen if isinstance(each, WorkloadAdmin)), key=lambda each: each.model.kind
    )
    kinds = {admin: seen[admin] for admin in in_order}
    pools, invoices = by_model[Pool], by_model[Invoice]
    return {
        "outages": [*_full_disk(), *_outages()],
        "tallies": [_tally(admin, scope, request) for admin, scope in kinds.items()],
        **_troubles(seen),
        "workloads": _workloads(kinds),
        "starts": list(_start_times(kinds)),
        "pools": pools in seen and _pools(pools, seen[pools]),
        "spend": invoices in seen and _spend(seen[invoices]),
    }


def _full_disk() -> list[str]:
    return [shortage] if settings.RUNTIME == "local" and (shortage := settings.DISK.shortage()) else []


def _outages() -> list[str]:
    try:
        redis.client().ping()
    except RedisError:
        return ["Redis does not answer, so nothing starts or is suspended."]
    return [meaning for name, meaning in SILENCES.items() if not heartbeats.is_beating(name)]


def _tally(admin: WorkloadAdmin, scope: UserScope, request: HttpRequest) -> dict[str, Any]:
    up, *others = (
        {"state": state, "count": count, "page": list_of(admin.model, state=state)}
        for state, count in admin.count_live(scope).items()
    )
    return {
        "admin": admin,
        "page": list_of(admin.model),
        "up": up,
        "others": [each for each in others if each["count"]],
        "new": admin.has_add_permission(request) and reverse(f"admin:{admin.opts.db_table}_add"),
    }


def _troubles(seen: dict[ConsoleAdmin, UserScope]) -> dict[str, Any]:
    rows, more = [], {}
    for admin, scope in seen.items():
        if admin.trouble:
            troubled = _latest_first(admin, scope).filter(admin.trouble())
            shown = troubled[:MOST_TROUBLES_OF_A_KIND]
            rows += [Row(admin, each, *admin.complaint(each)) for each in shown]
            if len(shown) == MOST_TROUBLES_OF_A_KIND and (rest := troubled.count() - len(shown)):
                noun = admin.opts.verbose_name_plural if rest > 1 else admin.opts.verbose_name
                only = {"state": ATTENTION} if StateFilter in admin.list_filter else {}
                more[f"{rest} more {noun}"] = list_of(admin.model, **only)
    return {"troubles": sorted(rows, key=lambda row: row.since, reverse=True), "more_troubles": more}


def _workloads(kinds: dict[WorkloadAdmin, UserScope]) -> list[Row]:
    """What runs, and after that what sleeps."""
    rows = []
    for admin, scope in kinds.items():
        live = _latest_first(admin, scope).filter(state__in=admin.live_states).exclude(state="failed")
        asleep = Case(When(state=admin.resting_state, then=1), default=0)
        for each in live.annotate(asleep=asleep).order_by("asleep", "-changed_at")[:MOST_WORKLOADS]:
            rows.append(Row(admin, each, each.state))
    return sorted(rows, key=lambda row: (row.instance.asleep, -row.since.timestamp()))[:MOST_WORKLOADS]


def _latest_first(admin: ConsoleAdmin, scope: UserScope) -> Any:
    # Not by an indexed column: PostgreSQL might walk that index through all of history.
    order = "-changed_at" if hasattr(admin.model, "changed_at") else "-created_at"
    return admin.rows(scope).select_related(*admin.list_select_related or [None]).order_by(order)


def _start_times(kinds: dict[WorkloadAdmin, UserScope]) -> Iterator[dict[str, Any]]:
    for admin, scope in kinds.items():
        rows, times = admin.rows(scope), defaultdict(list)
        # An index gives the latest of all, or of one organization, but not of several.
        for ours in [rows] if scope.staff else [rows.filter(organization=each) for each in scope.roles]:
            for start, took in admin.start_times(ours):
                times[start].append(took)
        for start, taken in sorted(times.items(), reverse=True):
            figures = {"median": _percentile(taken, 50), "slow": _percentile(taken, 95), "count": len(taken)}
            yield {"admin": admin, "start": start, **figures}


def _percentile(times: Sequence[timedelta], percent: int) -> str:
    seconds = sorted(times)[math.ceil(len(times) * percent / 100) - 1].total_seconds()
    return f"{seconds * 1000:.0f} ms" if seconds < 1 else f"{seconds:.1f} s"


def _pools(admin: ConsoleAdmin, scope: UserScope) -> dict[str, Any]:
    return {
        "page": list_of(Pool),
        "rows": admin.rows(scope).select_related("template").order_by("ready", "template__name")[:MOST_POOLS],
    }


def _spend(scope: UserScope) -> dict[str, Any]:
    """From the sums that caps are checked against, and not from the usage behind them."""
    this_month = Spend.objects.filter(month=months.start_of(timezone.now()), amount__gt=0)
    projects = scope.limit(Project.objects.select_related("organization"))
    amounts = dict(this_month.filter(owner__in=projects.values("pk")).values_list("owner", "amount"))
    total, largest = sum(amounts.values(), Decimal(0)), sorted(amounts, key=amounts.__getitem__, reverse=True)
    shown = projects.in_bulk(largest[:MOST_PROJECTS])
    only = list(scope.limit(Organization.objects.all(), "pk")[:2])
    cap = only[0].spend_cap if len(only) == 1 else None
    return {
        "total": money.shown(total),
        "cap": cap is not None and money.shown(cap),
        "in_one_organization": len(only) == 1,
        "projects": [
            {
                "project": shown[pk],
                "amount": money.shown(amounts[pk]),
                "share": round(100 * amounts[pk] / total),
            }
            for pk in largest[:MOST_PROJECTS]
        ],
    }
