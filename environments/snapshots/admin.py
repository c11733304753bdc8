from typing import Any

from django.contrib import admin
from django.db.models import Exists, OuterRef, Q, QuerySet
from django.http import HttpRequest
from django.template.defaultfilters import filesizeformat
from django.template.loader import render_to_string

from billing.console import MeteredAdmin
from environments.snapshots import lifecycle
from environments.snapshots.models import Snapshot, with_charges
from kimo.console import problems
from kimo.console.actions import MemberAction
from kimo.console.display import link_to
from projects.models import Ownership
from projects.people import find_ownership, has_control

MAX_TABLE_ROWS = 50
RETENTION_TEXTS: dict[str, str] = {
    Snapshot.KeptFor.OWNER: "Until it is deleted or expires",
    Snapshot.KeptFor.SCHEDULE: "Until its environment's schedule has newer ones",
    Snapshot.KeptFor.NAME: "Until its session's name wakes or is deleted",
    Snapshot.KeptFor.ROLLBACK: "While the environment that it was published to can go back to it",
    Snapshot.KeptFor.RECOVERY: "For three days, in case its files are needed",
}


def snapshots_table(*conditions: Any, **filters: str) -> str:
    """Return an HTML table of the newest snapshots that match the filters and are not deleted."""
    matching = Snapshot.objects.filter(*conditions, **filters).exclude(state=Snapshot.State.DELETED)
    newest = with_charges(matching).order_by("-created_at")[:MAX_TABLE_ROWS]
    return render_to_string("console/snapshots_table.html", {"snapshots": newest})


@admin.register(Snapshot)
class SnapshotAdmin(MeteredAdmin):
    icon, sidebar = "photo_camera", ("Workloads", 61)
    about = "A snapshot is a saved workspace. Take one on the page of a session or an environment."
    list_display = [
        *("__str__", "organization", "project", "state_label"),
        *("parent", "size", "own", "shared", "created_at"),
    ]
    list_select_related = ["organization", "project"]
    search_fields = ["name", "=id", "=source_id", "project__name"]
    fields = [
        *("id", "organization", "project", "template", "state_label", "reason", "source", "parent"),
        *("trigger", "kept", "size", "own", "shared", "frozen", "cost"),
        *("created_at", "expires_at", "children"),
    ]
    actions_detail = bulk_actions = ["remove"]

    def problem_filter(self) -> Q:
        return Q(state=Snapshot.State.ERROR) & problems.failed_recently(Snapshot)

    def get_queryset(self, request: HttpRequest) -> QuerySet[Any]:
        return with_charges(super().get_queryset(request))

    def kept(self, snapshot: Snapshot) -> str:
        if not snapshot.project_id:
            return "Free"
        return f"{RETENTION_TEXTS[snapshot.kept_for]}. It is {'free' if snapshot.is_free else 'charged'}"

    def source(self, snapshot: Snapshot) -> str:
        if snapshot.environment_id:
            return link_to("workspaces_environment", snapshot.environment_id)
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
        """Return the snapshots that follow this one, except those of another, personal workload."""
        personal = Ownership.objects.filter(pk=OuterRef("source_id")).exclude(pk=snapshot.source_id)
        return snapshots_table(~Exists(personal), parent_id=snapshot.pk)

    remove = MemberAction(
        "Delete",
        "What no other snapshot uses is removed, for good.",
        when=lambda snapshot: snapshot.state == Snapshot.State.READY and bool(snapshot.project_id),
        allows=lambda snapshot, scope: has_control(
            scope, snapshot.organization_id, find_ownership(snapshot.source_id)
        ),
        danger=True,
    ).calls(lifecycle.delete)
