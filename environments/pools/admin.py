from typing import Any

from django.contrib import admin
from django.db.models import Q, QuerySet
from django.http import HttpRequest
from django.template.loader import render_to_string

from environments.pools.models import Pool, pools_with_counts
from kimo.console.filters import OrganizationFilter
from kimo.console.front_page import VisibleAdmins, panel
from kimo.console.links import changelist_url
from kimo.console.model_admins import ConsoleAdmin
from projects.access import MinRole, Scope

SHOWN_POOLS = 6


@admin.register(Pool)
class PoolAdmin(ConsoleAdmin):
    icon, sidebar = "local_fire_department", ("Workloads", 71)
    about = "A pool keeps spares running, so that a start is warm. Give a template a pool size to get one."
    made_from = "catalog.Template"
    seen_by, organization_column = MinRole.PROJECT_MEMBER, "template__organization"
    list_display = ["template", "organization", "kind", "ready", "warming", "problem"]
    list_filter = ["kind", OrganizationFilter]
    list_select_related = ["template__organization"]
    search_fields = ["template__name", "template__digest", "template__organization__name"]
    fields = [*list_display, "spares"]

    def rows(self, scope: Scope) -> QuerySet[Any]:
        return pools_with_counts().filter(pk__in=super().rows(scope).values("pk"))

    def problem_filter(self) -> Q:
        return ~Q(problem="")

    def describe_problem(self, instance: Pool) -> tuple[str, str]:
        return "failing", instance.problem

    def organization(self, pool: Pool) -> str:
        return pool.template.organization.name

    def ready(self, pool: Any) -> str:
        return f"{pool.ready} of {pool.size}"

    def warming(self, pool: Any) -> int:
        return pool.warming

    def spares(self, pool: Pool) -> str:
        return render_to_string("console/spares_table.html", {"spares": pool.spares.order_by("created_at")})


@panel(30, side="console/front/pools.html")
def pools_panel(request: HttpRequest, visible: VisibleAdmins) -> dict[str, Any] | None:
    """Return the context that shows the emptiest pools on the front page."""
    if (pools := admin.site.get_model_admin(Pool)) not in visible:
        return None
    rows = pools.rows(visible[pools]).select_related("template").order_by("ready", "template__name")  # type: ignore[attr-defined]
    return {"pools": {"page": changelist_url(Pool), "rows": rows[:SHOWN_POOLS]}}
