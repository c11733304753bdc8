import shlex
from datetime import datetime
from typing import Any

from django.contrib import admin
from django.db.models import QuerySet
from django.db.models.functions import Left
from django.http import HttpRequest, HttpResponseBase
from django.template.defaultfilters import filesizeformat, pluralize
from django.utils.html import format_html
from django.utils.text import Truncator

from environments.runs import cells, lifecycle
from environments.runs.admin import results
from environments.runs.api.runs import respond_with_stored
from environments.runs.api.serializers import PruneInput
from environments.runs.models import Run, exec_target_models, without_output
from environments.runs.output import HEAD_BYTES, Stream
from kimo.console import forms, inputs, streams
from kimo.console.actions import OwnerAction, UserAction
from kimo.console.display import link, link_to, preformatted
from kimo.console.filters import OrganizationFilter, ProjectFilter, StateFilter
from kimo.console.model_admins import StateMachineAdmin
from kimo.console.results import Notice
from projects.access import MinRole, Scope
from projects.admin.tenancies import ProjectAdmin
from projects.models import Project


def command_line(run: Run) -> str:
    """Return the run's command as a shell takes it, or the start of its code, which RunAdmin loads."""
    if run.context:
        return run.code_start  # type: ignore[attr-defined]
    return run.command if isinstance(run.command, str) else shlex.join(run.command)


@admin.register(Run)
class RunAdmin(StateMachineAdmin):
    icon, sidebar = "play_arrow", ("Workloads", 60)
    about = "A run is a command or code in a workload, with its result. Start one on the workload's page."
    seen_by = MinRole.USER
    fields_seen_by = {"project": MinRole.PROJECT_MEMBER}
    made_from = "sandboxes.Session"
    list_display = ["short_command", "where", "state_label", "detail", "created_at"]
    list_filter = [StateFilter, OrganizationFilter, ProjectFilter]
    search_fields = ["=id", "=target_id", "argv", "code"]
    fields = [
        *("id", "where", "project", "full_command", "full_code", "context", "cwd"),
        *("state_label", "reason", "detail", "stdout", "stderr", "traceback", "started_at", "ended_at"),
    ]
    sections = ["console/run_results.html", *StateMachineAdmin.sections]
    buttons = ["cancel"]

    def get_queryset(self, request: HttpRequest) -> QuerySet:
        return without_output(super().get_queryset(request)).annotate(code_start=Left("code", 2000))

    def optional_fields(self, run: Run) -> dict[str, Any]:
        is_code = bool(run.context)
        shown = {"full_command": not is_code, "full_code": is_code, "context": is_code}
        return super().optional_fields(run) | shown | {"traceback": is_code and run.exception}

    def list_warnings(self, request: HttpRequest, run: Run) -> list[str]:
        capped = (
            ["Some of its output was left out, because it exceeded a limit."] if run.output_capped else []
        )
        return [*capped, *super().list_warnings(request, run)]

    def page_context(self, request: HttpRequest, run: Run) -> dict[str, Any]:
        found = cells.read_results(run)
        shown = [results.present(each.data) for each in found[: results.MAX_SHOWN_RESULTS]]
        return {"results": shown, "more_results": len(found) - len(shown)}

    @admin.display(description="Command")
    def short_command(self, run: Run) -> str:
        return Truncator(command_line(run)).chars(60)

    @admin.display(description="Command")
    def full_command(self, run: Run) -> str:
        return preformatted(command_line(run))

    @admin.display(description="Code")
    def full_code(self, run: Run) -> str:
        return preformatted(run.code)

    @admin.display(description="Exception")
    def traceback(self, run: Run) -> str:
        return preformatted(
            run.exception["traceback"] or f"{run.exception['name']}: {run.exception['value']}"
        )

    @admin.display(description="In")
    def where(self, run: Run) -> str:
        """Return a link to the run's workload."""
        return link_to(exec_target_models()[run.target_kind]._meta.db_table, run.target_id)

    def stdout(self, run: Run) -> str:
        return self._render_output(Stream(run, "stdout"))

    def stderr(self, run: Run) -> str:
        return self._render_output(Stream(run, "stderr"))

    def _render_output(self, stream: Stream) -> str:
        """Return HTML for the start of a stream with a link to all of it, or "-" if it is empty."""
        if not stream.size:
            return "-"
        label = f"Download all {filesizeformat(stream.size)}" if stream.size > HEAD_BYTES else "Download"
        return format_html(
            "{}{}", preformatted(stream.text), link(self.url(stream.name, stream.run.pk), label)
        )

    def get_urls(self) -> list[Any]:
        outputs = (
            self.route(f"<str:pk>/{name}/", name, self.output_view, name) for name in ("stdout", "stderr")
        )
        return [*outputs, *super().get_urls()]

    def output_view(self, request: HttpRequest, pk: str, name: str) -> HttpResponseBase:
        """Download a run's standard output or standard error."""

        def respond(run: Run) -> HttpResponseBase:
            response = respond_with_stored(Stream(Run.objects.get(pk=run.pk), name))
            response["Content-Disposition"] = f'attachment; filename="{run.pk}-{name}.txt"'
            return response

        return streams.serve(self, request, pk, respond)

    cancel = UserAction(
        "Cancel run",
        lambda run: (
            "The code is interrupted, and its context keeps its variables."
            if run.context
            else "The command is killed, with every process that it has started."
        ),
        when=lambda run: run.is_transitional,
        danger=True,
    ).calls(lifecycle.cancel)


class PruneForm(forms.ConsoleForm):
    serializer_class = PruneInput
    before = inputs.TextField("Ended before", required=True, help_text="In UTC, as in 2030-01-31 18:00.")


@OwnerAction(
    "Delete old runs",
    "The runs that ended before that time are removed with their output, for good. This frees storage.",
    danger=True,
    form=PruneForm,
)
def prune_runs(admin: Any, project: Project, scope: Scope, before: datetime) -> Notice:
    deleted, has_more = lifecycle.prune(project, before)
    if not deleted:
        return Notice.warning("Nothing was deleted, because no run ended before that time.")
    if has_more:
        return Notice.warning(f"{deleted} runs were deleted. More remain, so do this again.")
    return Notice(f"{deleted} run{pluralize(deleted, ' was,s were')} deleted.")


ProjectAdmin.add_button("prune_runs", prune_runs, in_menu=True)
