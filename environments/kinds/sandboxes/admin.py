from functools import partial
from typing import Any

from django.contrib import admin
from django.db.models import Q
from django.http import HttpRequest
from django.utils.html import format_html_join

from billing.tiers import get_tier
from environments.catalog.lifecycle import BASE
from environments.kinds.sandboxes import lifecycle, restarts, serializers
from environments.kinds.sandboxes.models import Reason, Session
from environments.runs.admin import command_line
from environments.runs.models import Run
from environments.runs.output import streams
from environments.snapshots.admin import snapshots_table
from environments.workloads.admin import WorkloadAdmin, WorkloadCreation
from kimo.console import forms, problems
from kimo.console.actions import Action, MemberAction
from kimo.console.display import link_to, preformatted
from kimo.core.errors import Invalid
from projects.access import Scope

MAX_RUNS_SHOWN = 20
State = Session.State
staff_ending = partial(Action, when=lambda session: session.accepts_runs, form=forms.ReasonForm, danger=True)


class NewSession(WorkloadCreation):
    serializer_class = serializers.SessionInput
    name = forms.TextField(
        required=False, help_text="With one, it sleeps when it ends, and wakes with its files."
    )
    idle_timeout_s = forms.TextField(
        label="Ends when idle for", required=False, help_text="15m, unless given."
    )
    max_lifetime_s = forms.TextField(label="Maximum lifetime", required=False, help_text="24h, unless given.")
    volume_id = forms.TextField(label="Volume", required=False, help_text="Its name or its id.")
    env = forms.EnvLinesField(label="Variables")
    public = forms.SwitchField(help_text="Anyone with its address can reach its ports, and not only members.")

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        template: Any = self.fields["template"]
        # An organization's `base` is made when it is first used.
        template.choices = sorted({(BASE, BASE), *template.choices[1:]})
        template.initial = BASE

    def create(self, **body: Any) -> Session:
        return lifecycle.create(self.find_project(body.pop("project")), actor=self.scope.actor, **body)


@admin.register(Session)
class SessionAdmin(WorkloadAdmin):
    icon, sidebar = "terminal", ("Workloads", 30)
    about = "A session is a sandbox for running code. It lasts until it is stopped, idle or too old."
    create_form = NewSession
    sleeping_state = State.PAUSED
    list_display = [
        *("id", "name", "organization", "project", "template_name"),
        *("state_label", "ended_by", "start", "created_at"),
    ]
    list_filter = [*WorkloadAdmin.list_filter, "state_reason", "warm", "preemptible", "public"]
    list_select_related = ["organization", "project", "template"]
    search_fields = ["=id", "name", "project__name", "template__name", "organization__name"]
    fields = [
        ("state_label", "detail"),
        ("organization", "project"),
        *("name", "template"),
        ("size", "node"),
        ("start", "cost"),
        ("idle_at", "expires_at"),
        *("preemptible", "ended_by", "evict_at", "volume", "restart", "began_as", "kept_workspace"),
        *("snapshots", "addresses", "public", "labels", "last_output"),
    ]
    actions_detail = ["open", "pause", "resume", "snapshot", "start_again", "stop", "terminate", "kill"]
    bulk_actions = ["stop"]
    change_form_outer_after_template = "console/session.html"

    def problem_filter(self) -> Q:
        """Match the sessions that are stuck or failed lately, except those deleted while they started."""
        was_withdrawn = Q(state_reason=Reason.CLIENT_DELETE)
        return problems.stuck(Session) | (problems.failed_recently(Session) & ~was_withdrawn)

    def describe_problem(self, instance: Session) -> tuple[str, str]:
        return super().describe_problem(instance)[0], instance.state_detail

    def optional_fields(self, instance: Session) -> dict[str, object]:
        return {
            "name": instance.name,
            "preemptible": instance.preemptible,
            "ended_by": instance.state_reason,
            "evict_at": instance.evict_at,
            "volume": instance.volume_id,
            "restart": instance.restart_of,
            "began_as": instance.snapshot_id,
            "kept_workspace": instance.is_workspace_kept,
            "snapshots": instance.last_snapshot_id or instance.final_snapshot_id,
            "addresses": instance.urls,
            "public": instance.public,
            "labels": instance.metadata,
            "last_output": instance.last_logs,
        }

    def page_context(self, request: HttpRequest, instance: Session) -> dict[str, Any]:
        """Return the session's latest runs that the user may see, oldest first."""
        visible = self.admin_site.get_model_admin(Run).get_queryset(request).defer(None)
        latest = visible.filter(target_id=instance.pk).defer("stdout_tail", "stderr_tail")
        runs = list(latest[:MAX_RUNS_SHOWN])[::-1]
        return {"runs": [{"run": run, "command": command_line(run), "streams": streams(run)} for run in runs]}

    @admin.display(description="Template", ordering="template__name")
    def template_name(self, session: Session) -> str:
        return session.template.name

    def detail(self, session: Session) -> str:
        return session.state_detail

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

    @admin.display(description="Workspace")
    def kept_workspace(self, session: Session) -> str:
        return f"Kept until {session.workspace_kept_until:%Y-%m-%d %H:%M} UTC, as its final snapshot failed"

    def snapshots(self, session: Session) -> str:
        return snapshots_table(source_id=session.pk)

    def addresses(self, session: Session) -> str:
        return format_html_join("", "<p>{}: {}</p>", session.urls.items())

    @admin.display(description="Metadata")
    def labels(self, session: Session) -> str:
        return format_html_join("", "<p>{}: {}</p>", session.metadata.items())

    def last_output(self, session: Session) -> str:
        return preformatted(session.last_logs)

    @MemberAction("Open", when=lambda session: session.is_up and bool(session.urls))
    def open(self, session: Session, scope: Scope) -> str:
        return lifecycle.log_in(session, scope=scope).url

    pause = MemberAction(
        "Pause", "Its unfinished runs are cancelled.", when=lambda s: s.state == State.RUNNING
    ).calls(lifecycle.pause)

    resume = MemberAction(
        "Resume", "It continues where it was.", when=lambda s: s.state == State.PAUSED
    ).calls(lifecycle.resume)

    snapshot = MemberAction(
        "Snapshot",
        "It is frozen while its files are read.",
        when=lambda session: session.state == State.RUNNING or session.is_workspace_kept,
    ).calls(lifecycle.take_snapshot)

    @MemberAction(
        "Start again",
        "A new session begins with its files and its settings.",
        when=lambda session: not session.live and restarts.has_kept_files(session),
    )
    def start_again(self, session: Session, scope: Scope) -> Session:
        return lifecycle.create(session.project, actor=scope.actor, restart_of=session.pk)

    stop = MemberAction(
        "Stop",
        "Its workspace is removed, for good. Its runs and their output stay.",
        when=lambda session: session.accepts_runs,
        danger=True,
    ).calls(lifecycle.delete)

    terminate = staff_ending(
        "Terminate", "It ends with operator_terminated. Its owner sees the reason."
    ).calls(lifecycle.terminate)

    kill = staff_ending(
        "Kill", "It ends with policy_violation, and loses its files. Its owner sees the reason."
    ).calls(lifecycle.kill)
