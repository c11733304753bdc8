from datetime import timedelta
from typing import Any

from django.contrib import admin
from django.db.models import Q
from django.utils import timezone
from django.utils.html import format_html, format_html_join

from environments.catalog.models import Template
from environments.kinds.challenges import flags, lifecycle, serializers
from environments.kinds.challenges.models import STARTED_STATES, Instance
from environments.runs.admin.targets import ExecTargetAdmin, code_buttons, run_button
from environments.workloads.admin import WorkloadCreation
from kimo.console import forms, inputs, problems
from kimo.console.actions import MemberAction
from kimo.console.display import link, preformatted
from kimo.console.results import Notice
from kimo.core.errors import KimoError
from projects.access import MinRole, Scope
from projects.admin.tenancies import ProjectAdmin
from projects.models import Project

State = Instance.State


class NewInstance(WorkloadCreation):
    serializer_class = serializers.InstanceInput
    team = inputs.TextField(
        required=True, help_text="If it has a live instance of this template, you get that one."
    )
    ttl_override = inputs.TextField(label="Lasts", help_text="Such as 2h. The template's, unless given.")
    ends_by = inputs.TextField(help_text="It ends then at the latest. In UTC, as in 2030-01-31 18:00.")

    def create(self, **body: Any) -> Instance | Notice:
        instance, is_new = lifecycle.launch(
            self.find_project(body.pop("project")), actor=self.scope.actor, **body
        )
        if not is_new:
            return Notice.warning(
                "No new instance was made, because the team has this one already.", instance
            )
        return instance


class ExtendForm(forms.ConsoleForm):
    serializer_class = serializers.ExtendInput
    ttl = inputs.TextField(required=True, label="Total from its start", help_text="Such as 2h, or 90 min.")


@admin.register(Instance)
class InstanceAdmin(ExecTargetAdmin):
    icon, sidebar = "flag", ("Workloads", 20)
    about = "An instance is one team's copy of a challenge, with its own flag. It ends when its time is up."
    create_form = NewInstance
    list_display = [
        *("__str__", "team", "organization", "project"),
        *("state_label", "time_left", "reason", "open_button"),
    ]
    list_filter = [*ExecTargetAdmin.list_filter, "warm"]
    list_select_related = ["organization", "project", "seat", "template"]
    search_fields = [
        "seat__name",
        "seat__team",
        "=id",
        "template__name",
        "project__name",
        "organization__name",
    ]
    sections = ["console/latest_runs.html", "console/trace.html"]
    fields = [
        *("state_label", "reason", "last_output", "time_left", "addresses", "team", "hidden_flag"),
        *("id", "organization", "project", "template", "start", "cost", "started_at", "expires_at"),
    ]
    buttons = ["open", "run", "extend", "restart", "remove"]
    more_buttons = ["run_code", "restart_context"]
    bulk_buttons = ["restart", "remove"]

    def problem_filter(self) -> Q:
        return Q(state=State.UNHEALTHY) | problems.stuck(Instance) | problems.failed_recently(Instance)

    def prepare_for_exec(self, target: Instance, actor: str) -> None:
        lifecycle.prepare_for_exec(target, actor=actor)

    def optional_fields(self, instance: Instance) -> dict[str, object]:
        return {"last_output": instance.last_logs}

    def last_output(self, instance: Instance) -> str:
        return preformatted(instance.last_logs)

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

    @MemberAction("Open", when=lambda instance: "://" in (instance.endpoint or ""), repeatable=True)
    def open(self, instance: Instance, scope: Scope) -> str | None:
        return instance.endpoint

    run = run_button(MinRole.PROJECT_MEMBER, when=lambda instance: instance.accepts_runs)
    run_code, restart_context = code_buttons(run)

    @MemberAction("Extend", "Set its whole lifetime.", when=lambda instance: instance.live, form=ExtendForm)
    def extend(self, instance: Instance, scope: Scope, ttl: float) -> Notice | None:
        """Extend the instance, and say so if a closing time gives it less than was asked for."""
        before = instance.expires_at
        lifecycle.extend(instance, ttl, actor=scope.actor)
        if not (instance.started_at and instance.expires_at):
            return None
        end = f"{instance.expires_at:%Y-%m-%d %H:%M:%S} UTC"
        if instance.expires_at < instance.started_at + timedelta(seconds=ttl):
            cause = (
                "it must end by then"
                if instance.expires_at == instance.ends_by
                else "its project closes then"
            )
            effect = (
                "It was not extended"
                if instance.expires_at == before
                else "It was extended less than you asked"
            )
            return Notice.warning(f"{effect}. It ends at {end}, because {cause}.")
        if instance.expires_at == before:
            return Notice.warning(
                f"It was not extended, because that is its lifetime already. It ends at {end}."
            )
        return None

    restart = MemberAction(
        "Restart",
        "Its pod is replaced, and the team's files are lost. Its flag, endpoint and expiry stay.",
        danger=True,
        when=lambda instance: instance.state in STARTED_STATES,
    ).calls(lifecycle.restart)

    remove = MemberAction(
        "Delete",
        "It ends now, and its files are lost. The team can launch again.",
        when=lambda i: i.live,
        danger=True,
    ).calls(lifecycle.delete)


class FlagForm(forms.ConsoleForm):
    serializer_class = serializers.FlagInput
    template = inputs.SelectField("Challenge")
    team = inputs.TextField(required=True)
    flag = inputs.TextField(required=True)

    def prepare(self) -> None:
        templates = Template.objects.filter(organization=self.instance.organization_id).order_by("name")
        self.set_choices("template", templates.values_list("name", "name").distinct())


@MemberAction("Check a flag", "Is it the one that this team was given?", form=FlagForm, repeatable=True)
def check_flag(admin: Any, project: Project, scope: Scope, template: str, team: str, flag: str) -> Notice:
    verdict = flags.check(project, template, team, flag)
    if verdict.correct:
        return Notice(f"That is the flag of {team}.")
    whose = f" It is the flag of {verdict.shared_from}." if verdict.shared_from else ""
    return Notice.warning(f"That is not the flag of {team}.{whose}")


ProjectAdmin.add_button("check_flag", check_flag, in_menu=True)
