from typing import Any

from django.contrib import admin
from django.db.models import Q
from django.http import HttpRequest
from django.utils import timezone
from django.utils.html import format_html, format_html_join

from environments.kinds.challenges import lifecycle, serializers
from environments.kinds.challenges.models import STARTED_STATES, Instance
from environments.workloads import logs
from environments.workloads.admin import WorkloadAdmin, WorkloadCreation
from kimo.console import forms, problems
from kimo.console.actions import MemberAction
from kimo.console.display import link
from kimo.core.errors import KimoError
from projects.access import Scope

LOG_LINES = 50
State = Instance.State


class NewInstance(WorkloadCreation):
    serializer_class = serializers.InstanceInput
    team = forms.TextField(help_text="If it has a live instance of this template, you get that one.")
    ttl_override = forms.TextField(
        label="Lasts", required=False, help_text="Such as 2h. The template's, unless given."
    )

    def create(self, **body: Any) -> Instance:
        return lifecycle.launch(self.find_project(body.pop("project")), actor=self.scope.actor, **body)[0]


class ExtendForm(forms.ConsoleForm):
    serializer_class = serializers.ExtendInput
    ttl = forms.TextField(label="Total from its start", help_text="Such as 2h, or 90 min.")


@admin.register(Instance)
class InstanceAdmin(WorkloadAdmin):
    icon, sidebar = "flag", ("Workloads", 20)
    about = "An instance is one team's copy of a challenge, with its own flag. It ends when its time is up."
    create_form = NewInstance
    list_display = [
        *("__str__", "team", "organization", "project"),
        *("state_label", "time_left", "reason", "open_button"),
    ]
    list_filter = [*WorkloadAdmin.list_filter, "warm"]
    list_select_related = ["organization", "project", "seat", "template"]
    search_fields = ["seat__name", "seat__team", "=id", "project__name", "organization__name"]
    change_form_outer_after_template = "console/instance.html"
    fields = [
        *("state_label", "reason", "time_left", "addresses", "team", "hidden_flag"),
        *("id", "organization", "project", "template", "start", "cost", "started_at", "expires_at"),
    ]
    actions_detail = ["open", "extend", "restart", "remove"]
    bulk_actions = ["restart", "remove"]

    class Media:
        js = ["kimo/countdown.js"]

    def problem_filter(self) -> Q:
        return Q(state=State.UNHEALTHY) | problems.stuck(Instance) | problems.failed_recently(Instance)

    def page_context(self, request: HttpRequest, instance: Instance) -> dict[str, Any]:
        try:
            return {"output": logs.read(instance, LOG_LINES)}
        except KimoError as error:
            return {"output": error.message}

    @admin.display(ordering="seat__team")
    def team(self, instance: Instance) -> str:
        return instance.seat.team

    @admin.display(ordering="expires_at")
    def time_left(self, instance: Instance) -> str:
        """Return the HTML of a countdown to the instance's expiry, or "-" if it is not running."""
        if instance.state not in STARTED_STATES or not instance.expires_at:
            return "-"
        # Send seconds, not a time of day, so that a browser with a wrong clock still counts down correctly.
        seconds = max(round((instance.expires_at - timezone.now()).total_seconds()), 0)
        return format_html('<span role="timer" data-seconds="{0}">{0} s</span>', seconds)

    @admin.display(description="Endpoints")
    def addresses(self, instance: Instance) -> str:
        rows = (
            (name, link(address, address) if "://" in address else address)
            for name, address in instance.endpoints.items()
        )
        return format_html_join("", "<p>{}: {}</p>", rows) or "-"

    @admin.display(description="Flag")
    def hidden_flag(self, instance: Instance) -> str:
        """Return HTML that reveals the flag on a click, or the error if it cannot be decrypted."""
        try:
            return format_html("<details><summary>Show</summary>{}</details>", instance.flag)
        except KimoError as error:
            return error.message

    @MemberAction("Open", when=lambda instance: "://" in (instance.endpoint or ""))
    def open(self, instance: Instance, scope: Scope) -> str | None:
        return instance.endpoint

    extend = MemberAction(
        "Extend",
        "Set its whole lifetime.",
        when=lambda i: i.live,
        form=ExtendForm,
    ).calls(lifecycle.extend)

    restart = MemberAction(
        "Restart",
        "Its pod and files are replaced. Its flag, endpoint and expiry stay.",
        when=lambda instance: instance.state in STARTED_STATES,
    ).calls(lifecycle.restart)

    remove = MemberAction(
        "Delete", "It ends now. The team can launch again.", when=lambda i: i.live, danger=True
    ).calls(lifecycle.delete)
