from django.contrib import admin

from billing.costs import MeteredAdmin
from environments.volumes import lifecycle
from environments.volumes.models import Volume
from kimo.core.console import console_action, link_to


@admin.register(Volume)
class VolumeAdmin(MeteredAdmin):
    list_display = ["name", "project", "state_label", "size_gib", "session", "reason", "created_at"]
    list_filter = ["state"]
    list_select_related = ["project"]
    search_fields = ["name", "=id", "project__name"]
    readonly_fields = fields = ["id", *list_display, "cost"]
    actions_detail = ["remove"]

    def session(self, volume: Volume) -> str:
        return link_to("sandboxes_session", volume.session_id)

    @console_action(
        "Delete",
        "Its data is removed, for good.",
        when=lambda volume: volume.state == Volume.State.AVAILABLE,
        danger=True,
    )
    def remove(self, volume: Volume, actor: str) -> None:
        lifecycle.delete(volume, actor=actor)
