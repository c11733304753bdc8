from typing import Any

from django.contrib import admin
from django.db.models import Q

from billing.console import MeteredAdmin
from environments.volumes import lifecycle
from environments.volumes.api import VolumeInput
from environments.volumes.models import Volume
from kimo.console import forms, inputs, problems
from kimo.console.actions import MemberAction
from kimo.console.display import link_to


class NewVolume(forms.CreateInProjectForm):
    serializer_class = VolumeInput
    name = inputs.TextField()
    size_gib = inputs.TextField(required=True, label="Size in GiB", initial=1)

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
