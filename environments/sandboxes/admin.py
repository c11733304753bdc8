from typing import Any

from django.contrib import admin
from django.http import HttpRequest
from django.utils.html import format_html_join

from billing.costs import MeteredAdmin
from billing.tiers import get_tier
from environments.runs.admin import command_line
from environments.runs.models import Run
from environments.runs.output import streams
from environments.sandboxes import lifecycle, saving
from environments.sandboxes.models import Session
from environments.snapshots.admin import snapshots_table
from kimo.core.console import console_action, link_to, page_of, preformatted
from kimo.core.errors import Invalid
from projects.admin import ReasonForm

SHOWN_RUNS = 20
State = Session.State


@admin.register(Session)
class SessionAdmin(MeteredAdmin):
    list_display = ["id", "project", "template", "state_label", "ended_by", "start", "created_at"]
    list_filter = ["state", "state_reason", "warm", "preemptible"]
    list_select_related = ["project", "template"]
    search_fields = ["=id", "project__name", "template__name"]
    fields = [
        ("project", "template"),
        ("state_label", "state_detail"),
        ("size", "node"),
        ("start", "preemptible"),
        ("idle_at", "expires_at"),
        *(
            "cost",
            "ended_by",
            "evict_at",
            "volume",
            "restart",
            "began_as",
            "snapshots",
            "addresses",
            "labels",
            "last_output",
        ),
    ]
    actions_detail = ["open", "pause", "resume", "snapshot", "terminate", "kill"]
    change_form_outer_after_template = "console/session.html"

    def get_fields(self, request: HttpRequest, obj: Any = None) -> list[Any]:
        shown = {"ended_by": obj.state_reason, "evict_at": obj.evict_at, "volume": obj.volume_id}
        shown |= {"restart": obj.restart_of, "addresses": obj.urls, "labels": obj.metadata}
        shown |= {"last_output": obj.last_logs, "began_as": obj.snapshot_id}
        shown["snapshots"] = obj.last_snapshot_id or obj.final_snapshot_id
        return [row for row in self.fields if shown.get(str(row), True)]

    def render_change_form(self, request: HttpRequest, context: dict[str, Any], **kwargs: Any) -> Any:
        session = kwargs["obj"]
        latest = Run.objects.filter(workplace_id=session.pk).defer("stdout_tail", "stderr_tail")
        if request.user.has_perm("runs.view_run"):
            context["runs"] = [
                {"run": run, "command": command_line(run), "streams": streams(run)}
                for run in latest.order_by("-created_at")[:SHOWN_RUNS]
            ][::-1]
        return super().render_change_form(request, context, **kwargs)

    @admin.display(description="Reason", ordering="state_reason")
    def ended_by(self, session: Session) -> str:
        return session.state_reason or "-"

    def size(self, session: Session) -> str:
        try:
            return "Tier {}: {:g} CPU, {} MiB, {} MiB of disk".format(session.tier, *get_tier(session.tier))
        except Invalid:  # The operator has removed it since.
            return f"Tier {session.tier}"

    @admin.display(description="Restart of")
    def restart(self, session: Session) -> str:
        return link_to("sandboxes_session", session.restart_of)

    def began_as(self, session: Session) -> str:
        return link_to("snapshots_snapshot", session.snapshot_id)

    def snapshots(self, session: Session) -> str:
        return snapshots_table(source_id=session.pk)

    def addresses(self, session: Session) -> str:
        return format_html_join("", "<p>{}: {}</p>", session.urls.items())

    @admin.display(description="Metadata")
    def labels(self, session: Session) -> str:
        return format_html_join("", "<p>{}: {}</p>", session.metadata.items())

    def last_output(self, session: Session) -> str:
        return preformatted(session.last_logs)

    @console_action("Open", "This signs you in to its first port.", when=lambda s: s.is_up and bool(s.urls))
    def open(self, session: Session, actor: str) -> str:
        return lifecycle.log_in(session, actor=actor).url

    @console_action("Pause", "Its unfinished runs are cancelled.", when=lambda s: s.state == State.RUNNING)
    def pause(self, session: Session, actor: str) -> None:
        lifecycle.pause(session, actor=actor)

    @console_action("Resume", "It goes on where it was.", when=lambda s: s.state == State.PAUSED)
    def resume(self, session: Session, actor: str) -> None:
        lifecycle.resume(session, actor=actor)

    @console_action(
        "Snapshot", "It is frozen while its files are read.", when=lambda s: s.state == State.RUNNING
    )
    def snapshot(self, session: Session, actor: str) -> str:
        return page_of(saving.take(session, actor=actor))

    @console_action(
        "Terminate",
        "It ends with operator_terminated. Its owner sees the reason.",
        when=lambda session: session.takes_runs,
        form=ReasonForm,
        danger=True,
    )
    def terminate(self, session: Session, actor: str, reason: str) -> None:
        lifecycle.terminate(session, actor=actor, reason=reason)

    @console_action(
        "Kill",
        "It ends with policy_violation. Its owner sees the reason.",
        when=lambda session: session.takes_runs,
        form=ReasonForm,
        danger=True,
    )
    def kill(self, session: Session, actor: str, reason: str) -> None:
        lifecycle.kill(session, actor=actor, reason=reason)
