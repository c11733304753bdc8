import shlex

from django.contrib import admin
from django.db.models import QuerySet
from django.http import HttpRequest
from django.utils.text import Truncator

from environments.runs import lifecycle
from environments.runs.models import Run, exec_target_models, without_output
from environments.runs.output import HEAD_BYTES, Stream
from kimo.console.actions import MemberAction
from kimo.console.display import link_to, preformatted
from kimo.console.filters import OrganizationFilter, ProjectFilter, StateFilter
from kimo.console.model_admins import StateMachineAdmin
from projects.access import MinRole


def command_line(run: Run) -> str:
    return run.command if isinstance(run.command, str) else shlex.join(run.command)


@admin.register(Run)
class RunAdmin(StateMachineAdmin):
    icon, sidebar = "play_arrow", ("Workloads", 60)
    about = "A run is a command in a session or an environment, with its result. Start one through the API."
    seen_by = MinRole.PROJECT_MEMBER
    list_display = ["short_command", "where", "state_label", "detail", "created_at"]
    list_filter = [StateFilter, OrganizationFilter, ProjectFilter]
    search_fields = ["=id", "=target_id", "argv"]
    fields = [
        *("id", "where", "project", "full_command", "cwd", "state_label", "reason", "detail"),
        *("stdout", "stderr", "started_at", "ended_at"),
    ]
    actions_detail = ["cancel"]

    def get_queryset(self, request: HttpRequest) -> QuerySet:
        return without_output(super().get_queryset(request))

    @admin.display(description="Command")
    def short_command(self, run: Run) -> str:
        return Truncator(command_line(run)).chars(60)

    @admin.display(description="Command")
    def full_command(self, run: Run) -> str:
        return preformatted(command_line(run))

    @admin.display(description="In")
    def where(self, run: Run) -> str:
        """Return a link to the run's session or environment."""
        return link_to(exec_target_models()[run.target_kind]._meta.db_table, run.target_id)

    def stdout(self, run: Run) -> str:
        return _render_output(Stream(run, "stdout"))

    def stderr(self, run: Run) -> str:
        return _render_output(Stream(run, "stderr"))

    cancel = MemberAction(
        "Cancel run",
        "The command is killed, with every process that it has started.",
        when=lambda run: run.is_transitional,
        danger=True,
    ).calls(lifecycle.cancel)


def _render_output(stream: Stream) -> str:
    """Return HTML for the start of a stream, noting how much is left out, or "-" if it is empty."""
    text, hidden_bytes = stream.text, stream.size - HEAD_BYTES
    if hidden_bytes > 0:
        text += f"\n[{hidden_bytes} more bytes can be read through the API]"
    return preformatted(text) if stream.size else "-"
