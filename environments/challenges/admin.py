from django.contrib import admin
from django.utils import timezone
from django.utils.html import format_html, format_html_join
from unfold.forms import BaseDialogForm

from billing.costs import MeteredAdmin
from environments.challenges import lifecycle
from environments.challenges.models import STARTED_STATES, Instance
from kimo.core.console import DurationField, console_action, preformatted
from kimo.core.errors import KimoError

LOG_LINES = 50


class ExtendForm(BaseDialogForm):
    ttl = DurationField(label="Total from its start", help_text="Such as 2h, or 90 min.")


@admin.register(Instance)
class InstanceAdmin(MeteredAdmin):
    list_display = ["__str__", "team", "project", "state_label", "time_left", "reason", "created_at"]
    list_filter = ["state", "warm"]
    list_select_related = ["project", "seat"]
    search_fields = ["seat__name", "seat__team", "=id", "project__name"]
    readonly_fields = fields = [
        *("id", "team", "template", "project", "state_label", "reason", "time_left", "addresses"),
        *("its_flag", "output", "start", "cost", "started_at", "expires_at"),
    ]
    actions_detail = ["extend", "restart", "remove"]

    class Media:
        js = ["kimo/countdown.js"]

    @admin.display(ordering="seat__team")
    def team(self, instance: Instance) -> str:
        return instance.seat.team

    @admin.display(ordering="expires_at")
    def time_left(self, instance: Instance) -> str:
        if instance.state not in STARTED_STATES or not instance.expires_at:
            return "-"
        # Seconds, and not a time of day, so that a browser with a wrong clock counts rightly.
        seconds = max(round((instance.expires_at - timezone.now()).total_seconds()), 0)
        return format_html('<span role="timer" data-seconds="{0}">{0} s</span>', seconds)

    @admin.display(description="Endpoints")
    def addresses(self, instance: Instance) -> str:
        link = '<a class="text-primary-600" href="{0}" rel="noreferrer">{0}</a>'
        rows = (
            (name, format_html(link, address) if "://" in address else address)
            for name, address in instance.endpoints.items()
        )
        return format_html_join("", "<p>{}: {}</p>", rows) or "-"

    @admin.display(description="Flag")
    def its_flag(self, instance: Instance) -> str:
        try:
            return format_html("<details><summary>Show</summary>{}</details>", instance.flag)
        except KimoError as error:
            return error.message

    def output(self, instance: Instance) -> str:
        try:
            return preformatted(lifecycle.logs(instance, LOG_LINES) or "None")
        except KimoError as error:
            return error.message

    @console_action("Extend", "Set its whole lifetime.", when=lambda instance: instance.live, form=ExtendForm)
    def extend(self, instance: Instance, actor: str, ttl: float) -> None:
        lifecycle.extend(instance, ttl, actor=actor)

    @console_action(
        "Restart",
        "Its pod and files are replaced. Its flag, endpoint and expiry stay.",
        when=lambda instance: instance.state in STARTED_STATES,
    )
    def restart(self, instance: Instance, actor: str) -> None:
        lifecycle.restart(instance, actor=actor)

    @console_action(
        "Delete",
        "It ends now. The team can launch another.",
        when=lambda instance: instance.live,
        danger=True,
    )
    def remove(self, instance: Instance, actor: str) -> None:
        lifecycle.delete(instance, actor=actor)
