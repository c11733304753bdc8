from typing import Any

from django.contrib import admin
from django.db.models import Exists, Model, OuterRef, Q, QuerySet
from django.http import HttpRequest, HttpResponseBase
from django.template.defaultfilters import filesizeformat
from django.template.loader import render_to_string

from billing.console import MeteredAdmin
from environments.snapshots import lifecycle
from environments.snapshots.api import stream_tar
from environments.snapshots.models import Snapshot, with_charges
from environments.snapshots.serializers import SnapshotInput
from kimo.console import forms, inputs, problems, streams
from kimo.console.actions import Button, MemberAction
from kimo.console.display import link, link_to
from projects.access import Scope
from projects.lifecycle import record_staff_entry
from projects.models import Ownership
from projects.people import find_ownership, has_control

MAX_TABLE_ROWS = 50
MAX_CHOICES = 200
RETENTION_TEXTS: dict[str, str] = {
    Snapshot.KeptFor.OWNER: "Until it is deleted or expires",
    Snapshot.KeptFor.SCHEDULE: "Until its environment's schedule has newer ones",
    Snapshot.KeptFor.NAME: "Until its session's name wakes or is deleted",
    Snapshot.KeptFor.ROLLBACK: "While the environment that it was published to can go back to it",
    Snapshot.KeptFor.RECOVERY: "For three days, in case its files are needed",
}


class SnapshotForm(forms.ConsoleForm):
    serializer_class = SnapshotInput
    name = inputs.TextField()
    ttl = inputs.TextField("Expires after", help_text="Such as 30d. Empty means never.")


class SnapshotSettingsForm(forms.SettingsForm):
    serializer_class = SnapshotInput
    name = inputs.TextField()
    expires_at = inputs.TextField(help_text="In UTC, as in 2030-01-31 18:00. Empty means never.")


def is_usable(snapshot: Snapshot) -> bool:
    """Return whether the snapshot is ready and a project's, and so can be changed or started from."""
    return snapshot.state == Snapshot.State.READY and bool(snapshot.project_id)


def _is_controlled(snapshot: Snapshot, scope: Scope) -> bool:
    return has_control(scope, snapshot.organization_id, find_ownership(snapshot.source_id))


def snapshot_choices(scope: Scope, organization_id: str, **filters: str) -> list[tuple[str, str]]:
    """Return the id and a description of the newest ready snapshots that the user may see."""
    ready = Snapshot.objects.filter(organization=organization_id, state=Snapshot.State.READY, **filters)
    newest = scope.restrict(ready.exclude(project=None)).order_by("-created_at")[:MAX_CHOICES]
    return [
        (each.pk, f"{each}, {each.created_at:%Y-%m-%d %H:%M:%S} UTC, {filesizeformat(each.size_bytes or 0)}")
        for each in newest
    ]


def find_to_start_from(scope: Scope, snapshot_id: str) -> Snapshot:
    """Return a snapshot that was chosen from `snapshot_choices`, and record it if staff take its files."""
    snapshot = Snapshot.objects.get(pk=snapshot_id)
    record_staff_entry(scope, snapshot.source_id)
    return snapshot


def start_button(label: str, model: type[Model]) -> Button:
    """Return a button for a snapshot's page, which opens the model's creation form with that snapshot."""

    @MemberAction(
        label,
        permission=f"{model._meta.app_label}.add_{model._meta.model_name}",
        when=is_usable,
        repeatable=True,
    )
    def start(admin: Any, snapshot: Snapshot, scope: Scope) -> str:
        chosen = {
            "organization": snapshot.organization_id,
            "project": snapshot.project_id,
            "snapshot_id": snapshot.pk,
        }
        return admin.admin_site.get_model_admin(model).url("add", **chosen)

    return start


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
        *("source", "size", "own", "shared", "created_at"),
    ]
    list_select_related = ["organization", "project"]
    search_fields = ["name", "=id", "=source_id", "project__name", "organization__name"]
    fields = [
        *("id", "organization", "project", "template", "state_label", "reason", "source", "parent"),
        *("trigger", "kept", "size", "own", "shared", "frozen", "cost", "download"),
        *("created_at", "expires_at", "children"),
    ]
    buttons, bulk_buttons = ["edit", "remove"], ["remove"]
    made_from = "workspaces.Environment"

    def get_urls(self) -> list[Any]:
        return [self.route("<str:pk>/tar/", "tar", self.tar_view), *super().get_urls()]

    def tar_view(self, request: HttpRequest, pk: str) -> HttpResponseBase:
        return streams.serve(self, request, pk, stream_tar)

    def optional_fields(self, instance: Snapshot) -> dict[str, object]:
        return {"download": instance.state == Snapshot.State.READY}

    def download(self, snapshot: Snapshot) -> str:
        return link(self.url("tar", snapshot.pk), "Its files, as a tar archive")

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

    @MemberAction(
        "Edit",
        "With a new expiry it is kept for you, and is charged.",
        when=is_usable,
        allows=_is_controlled,
        form=SnapshotSettingsForm,
    )
    def edit(self, snapshot: Snapshot, scope: Scope, **settings: Any) -> None:
        lifecycle.change(snapshot, **settings)

    remove = MemberAction(
        "Delete",
        lambda snapshot: (
            f"Its {filesizeformat(snapshot.size_bytes)} of files can never be restored from it again."
        ),
        when=is_usable,
        allows=_is_controlled,
        danger=True,
    ).calls(lifecycle.delete)
