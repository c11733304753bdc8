from functools import partial

from django.contrib import admin
from django.db.models import Q
from django.utils.html import format_html_join

from billing.tiers import get_tier
from environments.kinds.sandboxes import lifecycle, restarts
from environments.kinds.sandboxes.egress import lifecycle as egress_lifecycle
from environments.kinds.sandboxes.egress.forms import EgressForm, describe_egress, refusals_table
from environments.kinds.sandboxes.forms import NewSession, StopForm
from environments.kinds.sandboxes.models import Reason, Session
from environments.runs.admin.targets import ExecTargetAdmin, code_buttons, describe_full_disk, run_button
from environments.snapshots.admin import SnapshotAdmin, SnapshotForm, snapshots_table, start_button
from environments.volumes.models import Volume
from kimo.console import forms, problems
from kimo.console.actions import Action, MemberAction
from kimo.console.display import link_to, preformatted
from kimo.core.errors import Invalid
from projects.access import MinRole, Scope

State = Session.State
staff_ending = partial(Action, when=lambda session: session.accepts_runs, form=forms.ReasonForm, danger=True)


def _has_ended_with_files(session: Session) -> bool:
    return not session.live and restarts.has_kept_files(session)


def _can_take_snapshot(session: Session) -> bool:
    is_idle = session.started and not session.is_being_captured
    return is_idle or session.is_workspace_kept or (session.has_name and _has_ended_with_files(session))


def _describe_stop(session: Session) -> str:
    if session.final_snapshot:
        return "Its processes end. Its files are kept in a snapshot, as was asked when it was made."
    return "Its processes end, and its workspace is removed, for good. Its runs and their output stay."


@admin.register(Session)
class SessionAdmin(ExecTargetAdmin):
    icon, sidebar = "terminal", ("Workloads", 30)
    about = "A session is a sandbox for running code. It lasts until it is stopped, idle or too old."
    create_form = NewSession
    sleeping_state = State.PAUSED
    list_display = [
        *("id", "name", "organization", "project", "template_name"),
        *("state_label", "ended_by", "created_at"),
    ]
    list_filter = [*ExecTargetAdmin.list_filter, "state_reason", "warm", "preemptible", "public"]
    list_select_related = ["organization", "project", "template"]
    search_fields = ["=id", "name", "state_reason", "project__name", "template__name", "organization__name"]
    fields = [
        ("state_label", "detail"),
        ("organization", "project"),
        *("name", "template"),
        ("size", "node"),
        ("start", "cost"),
        ("idle_at", "expires_at"),
        *("preemptible", "ended_by", "evict_at", "volumes", "restart", "began_as", "kept_workspace"),
        *("snapshots", "addresses", "public", "network", "refused", "labels", "last_output"),
    ]
    buttons = [
        "open",
        "run",
        "run_code",
        "pause",
        "resume",
        "wake",
        "snapshot",
        "start_again",
        "stop",
        "discard",
    ]
    more_buttons = ["keep_alive", "set_egress", "restart_context", "terminate", "kill"]
    bulk_buttons = ["stop"]
    sections = ["console/session.html"]

    def problem_filter(self) -> Q:
        """Match the sessions that are stuck, full or failed lately, unless deleted while they started."""
        was_withdrawn = Q(state_reason=Reason.CLIENT_DELETE)
        return (
            problems.stuck(Session)
            | self.has_full_disk(lambda tier: Q(tier=tier))
            | (problems.failed_recently(Session) & ~was_withdrawn)
        )

    def describe_problem(self, instance: Session) -> tuple[str, str]:
        if full := describe_full_disk(instance):
            return "full", full
        return super().describe_problem(instance)[0], instance.state_detail

    def optional_fields(self, instance: Session) -> dict[str, object]:
        return {
            "name": instance.name,
            "preemptible": instance.preemptible,
            "ended_by": instance.state_reason,
            "evict_at": instance.evict_at,
            "volumes": instance.volumes_by_path,
            "restart": instance.restart_of,
            "began_as": instance.snapshot_id,
            "kept_workspace": instance.is_workspace_kept,
            "snapshots": instance.last_snapshot_id or instance.final_snapshot_id,
            "addresses": instance.urls,
            "public": instance.public,
            "refused": instance.egress_refusals.exists(),
            "labels": instance.metadata,
            "last_output": instance.last_logs,
        }

    def prepare_for_exec(self, target: Session, actor: str) -> None:
        lifecycle.prepare_for_use(target, actor=actor)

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

    def volumes(self, session: Session) -> str:
        by_path = session.volumes_by_path
        names = dict(Volume.objects.filter(pk__in=by_path.values()).values_list("pk", "name"))
        links = ((link_to("volumes_volume", id, names.get(id, "")), path) for path, id in by_path.items())
        return format_html_join("", "<p>{} at {}</p>", links)

    def began_as(self, session: Session) -> str:
        return link_to("snapshots_snapshot", session.snapshot_id)

    @admin.display(description="Workspace")
    def kept_workspace(self, session: Session) -> str:
        return f"Kept until {session.workspace_kept_until:%Y-%m-%d %H:%M} UTC, as its final snapshot failed"

    def snapshots(self, session: Session) -> str:
        return snapshots_table(source_id=session.pk)

    def network(self, session: Session) -> str:
        return describe_egress(session)

    @admin.display(description="Refused egress")
    def refused(self, session: Session) -> str:
        return refusals_table(session)

    def addresses(self, session: Session) -> str:
        return format_html_join("", "<p>{}: {}</p>", session.urls.items())

    @admin.display(description="Metadata")
    def labels(self, session: Session) -> str:
        return format_html_join("", "<p>{}: {}</p>", session.metadata.items())

    def last_output(self, session: Session) -> str:
        return preformatted(session.last_logs)

    @MemberAction("Open", when=lambda session: session.is_up and bool(session.urls), repeatable=True)
    def open(self, session: Session, scope: Scope) -> str:
        return lifecycle.log_in(session, scope=scope).url

    run = run_button(MinRole.PROJECT_MEMBER, when=lambda session: session.accepts_runs)
    run_code, restart_context = code_buttons(run)

    keep_alive = MemberAction(
        "Keep alive", "Its idle timeout starts again.", when=lambda session: session.accepts_runs
    ).calls(lifecycle.keep_alive)

    set_egress = MemberAction(
        "Change network",
        "It can be given no more than its template allows.",
        when=lambda session: session.started and not session.offline,
        form=EgressForm,
    ).calls(egress_lifecycle.set_egress)

    wake = MemberAction(
        "Wake",
        "A new session of this name begins with its files.",
        when=lambda session: session.has_name and _has_ended_with_files(session),
    ).calls(lifecycle.wake)

    pause = MemberAction(
        "Pause", "Its unfinished runs are cancelled.", when=lambda s: s.state == State.RUNNING
    ).calls(lifecycle.pause)

    resume = MemberAction(
        "Resume", "It continues where it was.", when=lambda s: s.state == State.PAUSED
    ).calls(lifecycle.resume)

    snapshot = MemberAction(
        "Snapshot",
        "It is frozen while its files are read.",
        when=_can_take_snapshot,
        form=SnapshotForm,
    ).calls(lifecycle.take_snapshot)

    @MemberAction(
        "Start again",
        "A new session begins with its files and its settings.",
        when=lambda session: not session.has_name and _has_ended_with_files(session),
    )
    def start_again(self, session: Session, scope: Scope) -> Session:
        return lifecycle.create(session.project, actor=scope.actor, restart_of=session.pk)

    stop = MemberAction(
        "Stop",
        _describe_stop,
        when=lambda session: session.accepts_runs,
        danger=True,
        form=StopForm,
    ).calls(lifecycle.delete)

    discard = MemberAction(
        "Delete files",
        "The files that were kept when it ended are removed, for good. It can then not be started again.",
        when=lambda session: _has_ended_with_files(session) and not session.wants_final_snapshot,
        danger=True,
    ).calls(lifecycle.delete)

    terminate = staff_ending(
        "Terminate", "It ends with operator_terminated. Its owner sees the reason."
    ).calls(lifecycle.terminate)

    kill = staff_ending(
        "Kill", "It ends with policy_violation, and loses its files. Its owner sees the reason."
    ).calls(lifecycle.kill)


SnapshotAdmin.add_button("start_session", start_button("Start a session", Session))
