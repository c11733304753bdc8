"""The front page's panel of this month's spend."""

from typing import Any

from django.contrib import admin
from django.http import HttpRequest
from django.utils import timezone

from billing import caps, months
from billing.models import Invoice, Spend
from kimo.console.front_page import VisibleAdmins, panel
from kimo.core import money
from projects.access import Scope
from projects.models import Organization, Project

MAX_PROJECTS = 4


@panel(40, tiles="console/front/spend_total.html", side="console/front/spend.html")
def spend_panel(request: HttpRequest, visible: VisibleAdmins) -> dict[str, Any] | None:
    """Return the panel's context, or None if the user may not see invoices."""
    scope = visible.get(admin.site.get_model_admin(Invoice))
    return {"spend": _summarize_spend(scope)} if scope else None


def _summarize_spend(scope: Scope) -> dict[str, Any]:
    """Return this month's total, the costliest projects, and the cap if the user sees one organization."""
    month = months.start_of(timezone.now())
    this_month = Spend.objects.filter(month=month, amount__gt=0)
    projects = scope.restrict(Project.objects.select_related("organization"))
    amounts = dict(this_month.filter(owner__in=projects.values("pk")).values_list("owner", "amount"))
    total = caps.sum_spend(scope.restrict(Organization.objects.all()).values("pk"), month)
    top_ids = sorted(amounts, key=lambda pk: amounts[pk], reverse=True)[:MAX_PROJECTS]
    top = projects.in_bulk(top_ids)
    rows = [
        {
            "project": top[pk],
            "amount": money.format_with_currency(amounts[pk]),
            "share": round(100 * amounts[pk] / max(total, sum(amounts.values()))),
        }
        for pk in top_ids
    ]
    organizations = list(scope.restrict(Organization.objects.all())[:2])
    cap = organizations[0].spend_cap if len(organizations) == 1 else None
    return {
        "total": money.format_with_currency(total),
        "cap": None if cap is None else money.format_with_currency(cap),
        "in_one_organization": len(organizations) == 1,
        "projects": rows,
    }
