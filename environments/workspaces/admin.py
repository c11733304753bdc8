from typing import Any

from django import forms
from django.contrib import admin
from django.http import HttpRequest
from django.utils.html import format_html
from unfold.forms import BaseDialogForm
from unfold.widgets import UnfoldAdminTextInputWidget

from billing.costs import MeteredAdmin
from environments.catalog.pods import runtime_notice
from environments.workspaces import addresses, lifecycle, timers
from environments.workspaces.models import LIVE, Environment
from kimo.core.console import console_action, page_of, preformatted

State = Environment.State


class PublishForm(BaseDialogForm):
    to = forms.CharField(label="Sibling's name", max_length=100, widget=UnfoldAdminTextInputWidget)


class StateFilter(admin.SimpleListFilter):
    title = parameter_name = "state"

    def lookups(self, request: HttpRequest, model_admin: Any) -> Any:
        return State.choices

    def queryset(self, request: HttpRequest, queryset: Any) -> Any:
        return queryset.filter(state=self.value()) if self.value() else queryset.filter(LIVE)


@admin.register(Environment)
class EnvironmentAdmin(MeteredAdmin):
    list_display = ["name", "project", "state_label", "reason", "public", "changed_at"]
    list_filter = [StateFilter, "public"]
    list_select_related = ["project"]
    search_fields = ["name", "=id", "=host", "project__name"]
    readonly_fields = fields = [
        *("id", "name", "project", "state_label", "reason", "last_output", "address", "public"),
        *("template", "cost", "keep_alive", "last_publication", "created_at"),
    ]
    actions_detail = ["open", "wake", "retry", "restart", "suspend", "publish", "remove"]

    def get_fields(self, request: HttpRequest, obj: Any = None) -> list[str]:
        shown = {"last_output": obj.last_logs, "last_publication": obj.publication, "keep_alive": obj.running}
        return [name for name in self.fields if shown.get(name, True)]

    def last_output(self, environment: Environment) -> str:
        return preformatted(environment.last_logs)

    def address(self, environment: Environment) -> str:
        link = '<a class="text-primary-600" href="{0}" rel="noreferrer">{0}</a><p class="text-subtle">{1}</p>'
        return format_html(
            link, addresses.url(environment), runtime_notice(environment.started_template) or ""
        )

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

    @console_action(
        "Open", "This signs you in to the app, and wakes it.", when=lambda e: e.state != State.DELETED
    )
    def open(self, environment: Environment, actor: str) -> str:
        return lifecycle.log_in(environment, actor=actor).url

    @console_action("Wake", "It gets a new pod.", when=lambda e: e.state == State.SUSPENDED)
    def wake(self, environment: Environment, actor: str) -> None:
        lifecycle.wake(environment, actor=actor)

    @console_action("Retry", "It gets a new pod.", when=lambda e: e.state == State.FAILED)
    def retry(self, environment: Environment, actor: str) -> None:
        lifecycle.retry(environment, actor=actor)

    @console_action("Restart", "Its pod is replaced. Its files stay.", when=lambda e: e.state == State.ACTIVE)
    def restart(self, environment: Environment, actor: str) -> None:
        lifecycle.restart(environment, actor=actor)

    @console_action("Suspend", "Its pod is deleted. Its files stay.", when=lambda e: e.running)
    def suspend(self, environment: Environment, actor: str) -> None:
        lifecycle.suspend(environment, actor=actor)

    @console_action(
        "Publish",
        "A copy of this workspace replaces the sibling's own.",
        when=lambda e: e.state != State.DELETED,
        form=PublishForm,
    )
    def publish(self, environment: Environment, actor: str, to: str) -> str:
        return page_of(lifecycle.publish(environment, to, actor=actor))

    @console_action(
        "Delete",
        "Its pod and its files are removed, for good.",
        when=lambda e: e.state != State.DELETED,
        danger=True,
    )
    def remove(self, environment: Environment, actor: str) -> None:
        lifecycle.delete(environment, actor=actor)
