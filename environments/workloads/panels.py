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
from kimo.console.front_page import PanelRow, VisibleAdmins, latest_first, panel
from kimo.console.links import changelist_url
from projects.access import Scope

MAX_WORKLOADS = 10


@panel(
    20,
    actions="console/front/new.html",
    tiles="console/front/counts.html",
    main="console/front/workloads.html",
    side="console/front/starts.html",
)
def workload_panels(request: HttpRequest, visible: VisibleAdmins) -> dict[str, Any] | None:
    """Return the context of the workload panels, or None if the user may see no kind of workload."""
    by_model = {admin.model: admin for admin in visible}
    admins = (by_model.get(kind.rows.model) for kind in workload_kinds.registry.values())
    if not (kinds := {admin: visible[admin] for admin in admins if admin}):
        return None
    summaries = [_summarize(admin, scope, request) for admin, scope in kinds.items()]
    return {
        "summaries": summaries,
        "workloads": _list_workloads(request, kinds),
        "starts": list(_summarize_starts(kinds)),
    }


def _summarize(admin: Any, scope: Scope, request: HttpRequest) -> dict[str, Any]:
    """Return one kind's tile: its counts by live state with their links, and a link to add one if allowed."""
    up, *others = (
        {"state": state, "count": count, "page": changelist_url(admin.model, state=state)}
        for state, count in count_live(admin.rows(scope)).items()
    )
    return {
        "admin": admin,
        "page": changelist_url(admin.model),
        "up": up,
        "others": [each for each in others if each["count"]],
        "new": admin.has_add_permission(request) and reverse(f"admin:{admin.opts.db_table}_add"),
    }


def _list_workloads(request: HttpRequest, kinds: VisibleAdmins) -> list[PanelRow]:
    """Return the live workloads that changed last, of all kinds, with paused or suspended ones at the end."""
    rows = []
    for admin, scope in kinds.items():
        live = latest_first(admin, scope).filter(state__in=admin.model.live_states).exclude(state="failed")
        asleep = Case(When(state=admin.sleeping_state, then=1), default=0)
        # Sorting only the ids is quicker than sorting whole rows with their joins.
        first = live.order_by(asleep, "-changed_at").values("pk")[:MAX_WORKLOADS]
        for each in latest_first(admin, scope).filter(pk__in=first).annotate(asleep=asleep):
            rows.append(PanelRow(request, admin, each, each.state))
    return sorted(rows, key=lambda row: (row.instance.asleep, -row.since.timestamp()))[:MAX_WORKLOADS]


def _summarize_starts(kinds: VisibleAdmins) -> Iterator[dict[str, Any]]:
    """Yield the median and the 95th percentile of recent start times, for each kind, warm and cold."""
    for admin, scope in kinds.items():
        rows, times = admin.rows(scope), defaultdict(list)
        # An index gives the latest of all, or of one organization, but not of several.
        for subset in (
            [rows] if scope.staff else [rows.filter(organization=each) for each in scope.organization_ids]
        ):
            for start, duration in admin.start_times(subset):
                times[start].append(duration)
        for start, durations in sorted(times.items(), reverse=True):
            median, slow = _format_percentile(durations, 50), _format_percentile(durations, 95)
            yield {"admin": admin, "start": start, "median": median, "slow": slow, "count": len(durations)}


def _format_percentile(times: Sequence[timedelta], percent: int) -> str:
    """Return the nearest-rank percentile of the times, as text such as "40 ms" or "1.5 s"."""
    seconds = sorted(times)[math.ceil(len(times) * percent / 100) - 1].total_seconds()
    return f"{seconds * 1000:.0f} ms" if seconds < 1 else f"{seconds:.1f} s"
