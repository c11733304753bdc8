from typing import Any

from django.contrib import admin
from django.db.models import QuerySet
from django.http import HttpRequest
from django.template.loader import render_to_string

from environments.pools.models import Pool, pools_with_levels
from kimo.core.console import ReadOnlyAdmin


@admin.register(Pool)
class PoolAdmin(ReadOnlyAdmin):
    list_display = ["template", "organization", "kind", "ready", "warming", "problem"]
    list_filter = ["kind"]
    search_fields = ["template__name"]
    readonly_fields = fields = [*list_display, "spares"]

    def get_queryset(self, request: HttpRequest) -> QuerySet:
        return pools_with_levels().select_related("template__organization")

    def organization(self, pool: Pool) -> str:
        return pool.template.organization.name

    def ready(self, pool: Any) -> str:
        return f"{pool.ready} of {pool.size}"

    def warming(self, pool: Any) -> int:
        return pool.warming

    def spares(self, pool: Pool) -> str:
        return render_to_string("console/spares_table.html", {"spares": pool.spares.order_by("created_at")})
