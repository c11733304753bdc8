from typing import Any

from django.contrib import admin
from django.db.models import QuerySet
from django.http import HttpRequest
from django.template.defaultfilters import filesizeformat
from django.template.loader import render_to_string

from billing.costs import MeteredAdmin
from environments.snapshots import lifecycle
from environments.snapshots.models import Snapshot, with_charges
from kimo.core.console import console_action, link_to

MOST_IN_A_TABLE = 50


def snapshots_table(**chosen: str) -> str:
    snapshots = with_charges(Snapshot.objects.filter(**chosen)).order_by("-created_at")
    return render_to_string("console/snapshots_table.html", {"snapshots": snapshots[:MOST_IN_A_TABLE]})


@admin.register(Snapshot)
class SnapshotAdmin(MeteredAdmin):
    list_display = ["__str__", "project", "state_label", "parent", "size", "own", "shared", "created_at"]
    list_filter = ["state"]
    list_select_related = ["project"]
    search_fields = ["name", "=id", "=source_id", "project__name"]
    readonly_fields = fields = [
        *("id", "project", "template", "state_label", "reason", "session", "parent"),
        *("size", "own", "shared", "frozen", "cost", "created_at", "expires_at", "children"),
    ]
    actions_detail = ["remove"]

    def get_queryset(self, request: HttpRequest) -> QuerySet[Any]:
        return with_charges(super().get_queryset(request))

    def session(self, snapshot: Snapshot) -> str:
        if snapshot.session_id:
            return link_to("sandboxes_session", snapshot.session_id)
        return "None: it is what its template's workspaces begin as"

    def parent(self, snapshot: Snapshot) -> str:
        return link_to("snapshots_snapshot", snapshot.parent_id)

    @admin.display(description="Files", ordering="size_bytes")
    def size(self, snapshot: Snapshot) -> str:
        return "-" if snapshot.size_bytes is None else filesizeformat(snapshot.size_bytes)

    @admin.display(description="Own size")
    def own(self, snapshot: Snapshot) -> str:
        return filesizeformat(snapshot.billed_bytes)

    @admin.display(description="Shared size")
    def shared(self, snapshot: Snapshot) -> str:
        return filesizeformat(snapshot.shared_bytes)

    @admin.display(description="Frozen for")
    def frozen(self, snapshot: Snapshot) -> str:
        return "-" if snapshot.frozen_ms is None else f"{snapshot.frozen_ms} ms"

    def children(self, snapshot: Snapshot) -> str:
        return snapshots_table(parent_id=snapshot.pk)

    @console_action(
        "Delete",
        "What no other snapshot uses is removed, for good.",
        when=lambda snapshot: snapshot.state == Snapshot.State.READY and bool(snapshot.project_id),
        danger=True,
    )
    def remove(self, snapshot: Snapshot, actor: str) -> None:
        lifecycle.delete(snapshot, actor=actor)
