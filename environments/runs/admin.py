import shlex

from django.contrib import admin
from django.db.models import QuerySet
from django.http import HttpRequest
from django.utils.text import Truncator

from environments.runs import lifecycle
from environments.runs.models import Run, without_output, workplace_models
from environments.runs.output import HEAD_BYTES, Stream
from kimo.core.console import StateMachineAdmin, console_action, link_to, preformatted


def command_line(run: Run) -> str:
    return run.command if isinstance(run.command, str) else shlex.join(run.command)


@admin.register(Run)
class RunAdmin(StateMachineAdmin):
    list_display = ["short_command", "where", "state_label", "detail", "created_at"]
    list_filter = ["state"]
    search_fields = ["=id", "=workplace_id"]
    readonly_fields = fields = [
        *("id", "where", "project", "whole_command", "cwd", "state_label", "reason", "detail"),
        *("stdout", "stderr", "started_at", "ended_at"),
    ]
    actions_detail = ["cancel"]

    def get_queryset(self, request: HttpRequest) -> QuerySet:
        return without_output(super().get_queryset(request))

    @admin.display(description="Command")
    def short_command(self, run: Run) -> str:
        return Truncator(command_line(run)).chars(60)

    @admin.display(description="Command")
    def whole_command(self, run: Run) -> str:
        return preformatted(command_line(run))

    @admin.display(description="In")
    def where(self, run: Run) -> str:
        return link_to(workplace_models()[run.workplace_kind]._meta.db_table, run.workplace_id)

    def stdout(self, run: Run) -> str:
        return _shown(Stream(run, "stdout"))

    def stderr(self, run: Run) -> str:
        return _shown(Stream(run, "stderr"))

    @console_action(
        "Cancel run", "All that it has started is killed.", when=lambda run: run.passing, danger=True
    )
    def cancel(self, run: Run, actor: str) -> None:
        lifecycle.cancel(run, actor=actor)


def _shown(stream: Stream) -> str:
    rest = f"\n[{stream.size - HEAD_BYTES} more bytes can be read through the API]"
    return preformatted(stream.text + rest * (stream.size > HEAD_BYTES)) if stream.size else "-"
