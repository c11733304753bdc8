"""The front page's panel of this month's spend."""

from decimal import Decimal
from typing import Any

from django.contrib import admin
from django.http import HttpRequest
from django.utils import timezone

from billing import months
from billing.models import Invoice, Spend
from kimo.console.front_page import Visible, panel
from kimo.core import money
from projects.access import UserScope
from projects.models import Organization, Project

MOST_PROJECTS = 4


@panel(40, tiles="console/front/spend_total.html", side="console/front/spend.html")
def spend_panel(request: HttpRequest, visible: Visible) -> dict[str, Any] | None:
    scope = visible.get(admin.site.get_model_admin(Invoice))
    return {"spend": _spend(scope)} if scope else None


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
