from typing import Any
from urllib.parse import unquote_to_bytes

from django.contrib import admin
from django.core.exceptions import PermissionDenied
from django.db.models import Q
from django.http import HttpRequest, HttpResponse, HttpResponseBase

from billing.console import MeteredAdmin
from environments.runs.admin import file_views
from environments.volumes import lifecycle
from environments.volumes.api import VolumeInput
from environments.volumes.files import VolumeFiles
from environments.volumes.models import Volume
from kimo.console import forms, inputs, problems, streams
from kimo.console.actions import Action, MemberAction
from kimo.console.display import link_to
from kimo.console.links import detail_url
from kimo.console.model_admins import Tab


class NewVolume(forms.CreateInProjectForm):
    serializer_class = VolumeInput
    name = inputs.TextField()
    size_gib = inputs.TextField(required=True, label="Size in GiB", initial=lifecycle.DEFAULT_SIZE_GIB)

    def create(self, **body: Any) -> Volume:
        return lifecycle.create(self.find_project(body.pop("project")), actor=self.scope.actor, **body)


@admin.register(Volume)
class VolumeAdmin(MeteredAdmin):
    icon, sidebar = "hard_drive", ("Workloads", 62)
    about = "A volume is a disk that outlives sessions, and serves one at a time."
    create_form = NewVolume
    list_display = [
        *("name", "organization", "project", "state_label"),
        *("size_gib", "session", "reason", "created_at"),
    ]
    list_select_related = ["organization", "project"]
    search_fields = ["name", "=id", "=session_id", "project__name", "organization__name"]
    fields = ["id", *list_display, "cost"]
    buttons = bulk_buttons = ["remove"]

    def get_urls(self) -> list[Any]:
        return [
            self.route("<str:pk>/files/", "files", self.files_page),
            self.route("<str:pk>/file/", "file", self.transfer),
            *super().get_urls(),
        ]

    def get_tabs(self, request: HttpRequest, instance: Volume) -> list[Tab]:
        if instance.state in Volume.billed_states and self._may_enter(request, instance):
            return [Tab("Overview", detail_url(instance)), Tab("Files", self.url("files", instance.pk))]
        return []

    def files_page(self, request: HttpRequest, pk: str) -> HttpResponse:
        if not self._may_enter(request, volume := self.get_object(request, pk)):
            raise PermissionDenied
        context = self.header_context(request, volume) | file_views.describe_folder(request, None)
        context |= {"state": self.state_label(volume), "file_url": self.url("file", pk)}
        return self.render_page(request, "console/files.html", context)

    def transfer(self, request: HttpRequest, pk: str) -> HttpResponseBase:
        """Serve a call of the file browser."""

        def respond(volume: Volume) -> HttpResponseBase:
            store = VolumeFiles(volume)
            return file_views.respond(
                request, store, store.locate(unquote_to_bytes(request.GET.get("path", "")))
            )

        return streams.serve(self, request, pk, respond, streams.CHANGING)

    def _may_enter(self, request: HttpRequest, volume: Volume) -> bool:
        """Return whether the user may use the volume's files. Staff who may only view it may not."""
        return self.may_act(request, volume, Action("Enter", by=self.seen_by))

    def problem_filter(self) -> Q:
        return Q(state=Volume.State.ERROR) | problems.stuck(Volume)

    def session(self, volume: Volume) -> str:
        return link_to("sandboxes_session", volume.session_id)

    remove = MemberAction(
        "Delete",
        lambda volume: f"Its disk of {volume.size_gib} GiB is removed with all its files, for good.",
        when=lambda volume: volume.state in (Volume.State.AVAILABLE, Volume.State.ERROR),
        danger=True,
    ).calls(lifecycle.delete)
