"""The front page's panels about workloads: how many there are, the latest, and how long starts take."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from datetime import timedelta
from typing import Any

from django.db.models import Case, When
from django.http import HttpRequest
from django.urls import reverse

from environments.workloads import kinds as workload_kinds
from environments.workloads.models import count_live
from kimo.console.front_page import Row, Visible, latest_first, panel
from kimo.console.links import list_of
from projects.access import UserScope

MOST_WORKLOADS = 10


@panel(
    20,
    actions="console/front/new.html",
    tiles="console/front/counts.html",
    main="console/front/workloads.html",
    side="console/front/starts.html",
)
def workload_panels(request: HttpRequest, visible: Visible) -> dict[str, Any] | None:
    by_model = {admin.model: admin for admin in visible}
    admins = (by_model.get(kind.rows.model) for kind in workload_kinds.registry.values())
    if not (kinds := {admin: visible[admin] for admin in admins if admin}):
        return None
    tallies = [_tally(admin, scope, request) for admin, scope in kinds.items()]
    return {"tallies": tallies, "workloads": _workloads(kinds), "starts": list(_start_times(kinds))}


def _tally(admin: Any, scope: UserScope, request: HttpRequest) -> dict[str, Any]:
    up, *others = (
        {"state": state, "count": count, "page": list_of(admin.model, state=state)}
        for state, count in count_live(admin.rows(scope)).items()
    )
    return {
        "admin": admin,
        "page": list_of(admin.model),
        "up": up,
        "others": [each for each in others if each["count"]],
        "new": admin.has_add_permission(request) and reverse(f"admin:{admin.opts.db_table}_add"),
    }


def _workloads(kinds: Visible) -> list[Row]:
    """What runs, and after that what sleeps."""
    rows = []
    for admin, scope in kinds.items():
        live = latest_first(admin, scope).filter(state__in=admin.model.live_states).exclude(state="failed")
        asleep = Case(When(state=admin.resting_state, then=1), default=0)
        for each in live.annotate(asleep=asleep).order_by("asleep", "-changed_at")[:MOST_WORKLOADS]:
            rows.append(Row(admin, each, each.state))
    return sorted(rows, key=lambda row: (row.instance.asleep, -row.since.timestamp()))[:MOST_WORKLOADS]


def _start_times(kinds: Visible) -> Iterator[dict[str, Any]]:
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
