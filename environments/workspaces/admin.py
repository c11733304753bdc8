from collections.abc import Iterable
from datetime import timedelta
from typing import Any

from django.contrib import admin
from django.db.models import OuterRef, Q, QuerySet, Subquery
from django.http import HttpRequest
from django.utils.html import format_html

from environments.catalog.pods import runtime_notice
from environments.control.console import STARTS_IN_A_SAMPLE, WorkloadAdmin, WorkloadCreation
from environments.workspaces import lifecycle, serializers, timers
from environments.workspaces.models import Environment
from kimo.core.models import Change
from projects.access import Scope
from projects.console import forms, trouble
from projects.console.actions import Action
from projects.console.display import link, preformatted
from projects.console.rights import Who

State = Environment.State


class NewEnvironment(WorkloadCreation):
    shape = serializers.EnvironmentInput
    name = forms.Text(required=False)
    app_ttl_s = forms.Text(
        label="Sleeps after", required=False, help_text="With no visit for this long: 15m, 2h."
    )
    env = forms.Variables(label="Variables")
    secret_env = forms.Variables(label="Secrets", help_text="They are stored encrypted, and never shown.")
    public = forms.Switch(help_text="Whoever knows its address can open it. Otherwise only members can.")

    def create(self, **body: Any) -> Environment:
        if "app_ttl_s" in body:
            body["agent_ttl_s"] = body["app_ttl_s"]  # It sleeps only when both have run out.
        return lifecycle.create(self.find_project(body.pop("project")), actor=self.scope.actor, **body)


class PublishForm(forms.Form):
    shape = serializers.PublishInput
    to = forms.Text(label="Sibling's name")


@admin.register(Environment)
class EnvironmentAdmin(WorkloadAdmin):
    icon = "web"
    about = "An environment is a web app with a disk that lasts. It sleeps when idle, and wakes on a request."
    creation = NewEnvironment
    live_states, resting_state = (
        (State.ACTIVE, State.STARTING, State.SUSPENDED, State.FAILED),
        State.SUSPENDED,
    )
    list_display = [
        "name",
        "organization",
        "project",
        "state_label",
        "reason",
        "access",
        "changed_at",
        "open_button",
    ]
    list_filter = [*WorkloadAdmin.list_filter, "public"]
    list_select_related = ["organization", "project"]
    search_fields = ["name", "=id", "=host", "project__name", "organization__name"]
    readonly_fields = fields = [
        *("state_label", "reason", "last_output", "address", "access", "id", "organization"),
        *("project", "template", "cost", "keep_alive", "last_publication", "created_at"),
    ]
    actions_detail = ["open", "wake", "retry", "restart", "suspend", "publish", "remove"]
    bulk_actions = ["suspend", "wake", "remove"]

    def trouble(self) -> Q:
        is_crashing = Q(state=State.STARTING) & ~Q(last_logs="")
        return Q(state=State.FAILED) | is_crashing | trouble.stuck(Environment)

    def start_times(self, rows: QuerySet[Any]) -> Iterable[tuple[str, timedelta]]:
        """The last start of each. A claim from a pool is none: it is born active."""
        trace = Change.objects.filter(subject=OuterRef("pk")).order_by("-id")
        up = trace.filter(source=State.STARTING, target=State.ACTIVE)
        latest = rows.filter(state__in=self.live_states).order_by("-changed_at")[:STARTS_IN_A_SAMPLE]
        starts = Environment.objects.filter(pk__in=latest.values("pk")).annotate(
            up=Subquery(up.values("id")[:1]),
            up_at=Subquery(up.values("at")[:1]),
            asked_at=Subquery(trace.filter(id__lt=OuterRef("up")).values("at")[:1]),
        )
        times = starts.values_list("asked_at", "up_at")
        return [("cold", up_at - asked_at) for asked_at, up_at in times if asked_at]

    def get_fields(self, request: HttpRequest, obj: Any = None) -> list[str]:
        shown = {
            "last_output": obj.last_logs,
            "last_publication": obj.publication,
            "keep_alive": obj.needs_pod,
        }
        return [name for name in self.fields if shown.get(name, True)]

    @admin.display(ordering="public")
    def access(self, environment: Environment) -> str:
        return "Public" if environment.public else "Members"

    def last_output(self, environment: Environment) -> str:
        return preformatted(environment.last_logs)

    def address(self, environment: Environment) -> str:
        url, notice = environment.url, runtime_notice(environment.started_template)
        return format_html('{}<p class="text-subtle">{}</p>', link(url, url), notice or "")

    def keep_alive(self, environment: Environment) -> str:
        left = timers.time_left([environment.pk])[environment.pk]
        if None in left.values():
            return "Unknown: Redis cannot be reached"
        return ", ".join(
            f"{activity}: {left[f'{activity}_s']:.0f} s of {ttl_s:g} s left"
            for _, activity, ttl_s in timers.both(environment)
        )

    def last_publication(self, environment: Environment) -> str:
        return f"{copy.state}: {copy.reason}" if (copy := environment.publication) else ""

    @Action("Open", by=Who.MEMBER, when=lambda e: e.state != State.DELETED)
    def open(self, environment: Environment, scope: Scope) -> str:
        return lifecycle.log_in(environment, actor=scope.actor).url

    @Action("Wake", "It gets a new pod.", by=Who.MEMBER, when=lambda e: e.state == State.SUSPENDED)
    def wake(self, environment: Environment, scope: Scope) -> None:
        lifecycle.wake(environment, actor=scope.actor)

    @Action("Retry", "It gets a new pod.", by=Who.MEMBER, when=lambda e: e.state == State.FAILED)
    def retry(self, environment: Environment, scope: Scope) -> None:
        lifecycle.retry(environment, actor=scope.actor)

    @Action(
        "Restart",
        "Its pod is replaced. Its files stay.",
        by=Who.MEMBER,
        when=lambda e: e.state == State.ACTIVE,
    )
    def restart(self, environment: Environment, scope: Scope) -> None:
        lifecycle.restart(environment, actor=scope.actor)

    @Action("Suspend", "Its pod is deleted. Its files stay.", by=Who.MEMBER, when=lambda e: e.needs_pod)
    def suspend(self, environment: Environment, scope: Scope) -> None:
        lifecycle.suspend(environment, actor=scope.actor)

    @Action(
        "Publish",
        "A copy of this workspace replaces the sibling's own.",
        by=Who.MEMBER,
        when=lambda e: e.state != State.DELETED,
        form=PublishForm,
    )
    def publish(self, environment: Environment, scope: Scope, to: str) -> Environment:
        return lifecycle.publish(environment, to, actor=scope.actor)

    @Action(
        "Delete",
        "Its pod and its files are removed, for good.",
        by=Who.MEMBER,
        when=lambda e: e.state != State.DELETED,
        danger=True,
    )
    def remove(self, environment: Environment, scope: Scope) -> None:
        lifecycle.delete(environment, actor=scope.actor)
