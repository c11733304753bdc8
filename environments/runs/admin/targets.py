"""The base admin of the workloads in which commands run, with their runs, terminals and files."""

import asyncio
from collections.abc import Callable
from dataclasses import replace
from functools import partial, reduce
from operator import or_
from typing import Any

from django.conf import settings
from django.core.exceptions import PermissionDenied
from django.db.models import Q
from django.http import HttpRequest, HttpResponse, HttpResponseBase
from django.template.defaultfilters import filesizeformat

from billing.tiers import get_tier
from environments.runs import contexts, lifecycle
from environments.runs.admin import file_views, terminal_views
from environments.runs.admin.runs import command_line
from environments.runs.api.serializers import ContextNameField, RunInput
from environments.runs.models import ExecTarget, Run
from environments.runs.output import streams as output_streams
from environments.workloads.admin import WorkloadAdmin
from environments.workloads.charts import NEARLY_FULL
from kimo.console import forms, inputs, streams
from kimo.console.actions import Action, Button
from kimo.console.model_admins import Tab
from kimo.console.results import Notice
from kimo.core.api.fields import Input
from projects.access import MinRole, Scope

MAX_RUNS_SHOWN = 20


class RunForm(forms.ConsoleForm):
    serializer_class = RunInput
    advanced = ["cwd", "env", "stdin", "timeout_ms"]
    command = inputs.TextareaField(required=True, help_text="For the shell.")
    cwd = inputs.TextField("Folder", help_text="Absolute, or relative to the workspace.")
    env = inputs.EnvLinesField("Variables")
    stdin = inputs.TextareaField("Input", strip=False)
    timeout_ms = inputs.TextField("Timeout", initial="1h", help_text="With its unit: 30s, 10m.")


class RunCodeForm(forms.ConsoleForm):
    serializer_class = RunInput
    advanced = ["language", "context", "cwd", "env", "timeout_ms"]
    code = inputs.TextareaField(required=True, rows=10, strip=False, help_text="Python, by default.")
    language = inputs.TextField(help_text="Such as python, bash, javascript or typescript.")
    context = inputs.TextField(initial="default", help_text="Code in one context shares its variables.")
    cwd = inputs.TextField("Folder", help_text="Where a new context starts.")
    env = inputs.EnvLinesField("Variables")
    timeout_ms = inputs.TextField("Timeout", initial="1h", help_text="With its unit: 30s, 10m.")


class RestartContextInput(Input):
    context = ContextNameField()  # type: ignore[assignment]


class RestartContextForm(forms.ConsoleForm):
    serializer_class = RestartContextInput
    context = inputs.TextField(required=True, initial="default")


def run_button(by: MinRole, when: Callable[[Any], bool]) -> Button:
    """Return the button that starts a run of a command, and leads to the run's page."""
    return _start_run_button(Action("Run", "Its output is kept.", by=by, when=when, form=RunForm))


def code_buttons(run: Button) -> tuple[Button, Button]:
    """Return the buttons that run code and that restart a context, for whoever may use the button `run`."""
    question = "Its variables stay for the next run, and its results are kept."
    run_code = _start_run_button(replace(run.action, label="Run code", question=question, form=RunCodeForm))

    @Action(
        "Restart context",
        "Its kernel is killed, and its variables are lost.",
        by=run.action.by,
        when=lambda target: target.is_up and bool(target.guest_contact),
        danger=True,
        form=RestartContextForm,
        repeatable=True,
    )
    def restart_context(admin: "ExecTargetAdmin", target: Any, scope: Scope, context: str) -> Notice:
        admin.prepare_for_exec(target, scope.actor)
        asyncio.run(contexts.restart(target.guest, context))
        return Notice(f"The context {context} was restarted.")

    return run_code, restart_context


def _start_run_button(action: Action) -> Button:
    @action
    def run(admin: "ExecTargetAdmin", target: ExecTarget, scope: Scope, **fields: Any) -> Run:
        admin.prepare_for_exec(target, scope.actor)
        return lifecycle.create(target, actor=scope.actor, is_awaited=False, **fields)

    return run


class ExecTargetAdmin(WorkloadAdmin):
    def prepare_for_exec(self, target: Any, actor: str) -> None:
        """Wake the workload for a run or a terminal, or raise a KimoError if it cannot be used."""
        raise NotImplementedError

    def get_urls(self) -> list[Any]:
        def serving(view: Callable[..., HttpResponseBase]) -> Callable[..., HttpResponseBase]:
            return lambda request, pk, **arguments: streams.serve(
                self, request, pk, partial(view, self, request, **arguments), streams.CHANGING
            )

        return [
            self.route("<str:pk>/terminal/", "terminal", self.terminal_page),
            self.route("<str:pk>/terminals/", "terminals", serving(terminal_views.list_or_open)),
            self.route("<str:pk>/terminals/<slug:terminal>/", "one_terminal", serving(terminal_views.use)),
            self.route("<str:pk>/files/", "files", self.files_page),
            self.route("<str:pk>/file/", "file", serving(file_views.transfer)),
            *super().get_urls(),
        ]

    def get_tabs(self, request: HttpRequest, instance: Any) -> list[Tab]:
        tabs = super().get_tabs(request, instance)
        if (instance.accepts_runs or instance.may_use_file_server) and self._may_enter(request, instance):
            tabs += [Tab(name.capitalize(), self.url(name, instance.pk)) for name in ("terminal", "files")]
        return tabs

    def list_warnings(self, request: HttpRequest, instance: Any) -> list[str]:
        return [*filter(None, [describe_full_disk(instance)]), *super().list_warnings(request, instance)]

    def page_context(self, request: HttpRequest, instance: Any) -> dict[str, Any]:
        """Return the workload's latest runs that the user may see, oldest first."""
        visible = self.admin_site.get_model_admin(Run).get_queryset(request).defer(None)
        latest = visible.filter(target_id=instance.pk).defer(
            "stdout_tail", "stderr_tail", "results_head", "results_tail", "code"
        )
        runs = list(latest[:MAX_RUNS_SHOWN])[::-1]
        shown = [{"run": run, "command": command_line(run), "streams": output_streams(run)} for run in runs]
        return {"runs": shown}

    def has_full_disk(self, has_tier: Callable[[int], Q]) -> Q:
        """Return the condition for the live workloads whose disk is nearly full, given that for a tier."""
        conditions = (
            Q(workspace_bytes__gte=get_tier(number).disk_mib * 2**20 * NEARLY_FULL) & has_tier(number)
            for number in range(1, len(settings.TIERS) + 1)
        )
        return Q(state__in=self.model.live_states) & reduce(or_, conditions)

    def terminal_page(self, request: HttpRequest, pk: str) -> HttpResponse:
        target = self._enter(request, pk)
        return self.render_tab(
            request, target, "console/terminal.html", terminals_url=self.url("terminals", pk)
        )

    def files_page(self, request: HttpRequest, pk: str) -> HttpResponse:
        target = self._enter(request, pk)
        context = file_views.describe_folder(request, target)
        return self.render_tab(
            request, target, "console/files.html", file_url=self.url("file", pk), **context
        )

    def _enter(self, request: HttpRequest, pk: str) -> ExecTarget:
        """Return the workload. Raises PermissionDenied for staff who may only view it."""
        if not self._may_enter(request, target := self.get_object(request, pk)):
            raise PermissionDenied
        return target

    def _may_enter(self, request: HttpRequest, target: ExecTarget) -> bool:
        return self.may_act(request, target, Action("Enter", by=self.seen_by))


def describe_full_disk(target: ExecTarget) -> str:
    """Return a warning if the live workload's disk is nearly full, or else ""."""
    used, limit = target.workspace_bytes, target.disk_limit_bytes
    if not (used and limit and used >= limit * NEARLY_FULL and target.state in target.live_states):
        return ""
    sizes = f"{filesizeformat(used)} of {filesizeformat(limit)}"
    state = "full" if used >= limit else "nearly full"
    return f"Its disk is {state}: {sizes}. Delete files, or use a larger tier."
