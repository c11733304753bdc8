from collections.abc import Iterable
from datetime import timedelta
from typing import Any
from urllib.parse import unquote

from django.contrib import admin
from django.db.models import Exists, OuterRef, Q, QuerySet, Subquery
from django.http import HttpRequest
from django.template.defaultfilters import filesizeformat
from django.template.loader import render_to_string
from django.utils.html import format_html

from environments.catalog.definition import Definition
from environments.catalog.models import Template
from environments.catalog.pods import runtime_notice
from environments.kinds.workspaces import forms, lifecycle, timers
from environments.kinds.workspaces.launches import admin as launch_admin  # noqa: F401 (it registers its page)
from environments.kinds.workspaces.models import HAS_PROBLEM, Environment
from environments.runs.admin.targets import ExecTargetAdmin, code_buttons, describe_full_disk, run_button
from environments.snapshots.admin import (
    SnapshotAdmin,
    SnapshotForm,
    find_to_start_from,
    snapshots_table,
    start_button,
)
from environments.workloads.admin import START_SAMPLE_SIZE
from kimo.console import problems
from kimo.console.actions import Action, MemberAction, UserAction
from kimo.console.display import link, link_to, preformatted, state_badge
from kimo.console.results import Notice
from kimo.core.models import Change
from projects import people
from projects.access import MinRole, Scope
from projects.webhooks.audit_table import audit_table

SHOWN_UPDATES = 5
SHOWN_CONFLICTS = 10
State = Environment.State


def _is_live(environment: Environment) -> bool:
    return environment.state != State.DELETED


def _has_files(environment: Environment) -> bool:
    return _is_live(environment) and environment.revision > 0


def _is_controlled(environment: Environment, scope: Scope) -> bool:
    return people.has_control(scope, environment.organization_id, environment.ownership)


def _has_tier(tier: int) -> Q:
    """Return the condition for environments that run at this tier. A definition omits its default."""
    stored = (
        Q(stored_definition__tier__isnull=True)
        if tier == Definition().tier
        else Q(stored_definition__tier=tier)
    )
    return Q(Exists(Template.objects.filter(stored, pk=OuterRef("started_template"))))


def _describe_deletion(environment: Environment) -> str:
    size = f" ({filesizeformat(environment.workspace_bytes)})" if environment.workspace_bytes else ""
    return f"Its address, its secrets and all its files{size} are removed, for good."


@admin.register(Environment)
class EnvironmentAdmin(ExecTargetAdmin):
    icon, sidebar = "web", ("Workloads", 10)
    about = "An environment is a web app with a disk that lasts. It sleeps when idle, and wakes on a request."
    create_form = forms.NewEnvironment
    other_create_forms = {"upload": ("Deploy an archive", forms.UploadedEnvironment)}
    sections = ["console/latest_runs.html", "console/trace.html"]
    sleeping_state = State.SUSPENDED
    seen_by = MinRole.USER
    fields_seen_by = dict.fromkeys(
        [
            "variables",
            "organization",
            "project",
            "running_template",
            "next_template",
            "latest_updates",
            "schedule",
            "snapshots",
        ],
        MinRole.PROJECT_MEMBER,
    )
    list_display = [
        *("name", "organization", "project", "state_label"),
        *("reason", "access", "changed_at", "open_button"),
    ]
    list_filter = [*ExecTargetAdmin.list_filter, "public"]
    list_select_related = ["organization", "project", "ownership__owner"]
    search_fields = [
        "name",
        "=id",
        "=host",
        "ownership__owner__username",
        "project__name",
        "organization__name",
    ]
    fields = [
        *("state_label", "reason", "last_output", "address", "access", "owner", "shared_with"),
        *("id", "organization", "project"),
        *("running_template", "next_template", "variables", "cost", "timers", "latest_updates", "schedule"),
        *("workspace", "snapshots", "created_at", "audit"),
    ]
    buttons = ["open", "wake", "retry", "restart", "suspend", "deploy", "edit", "share"]
    more_buttons = [
        *("run", "run_code", "restart_context", "keep_alive"),
        *("snapshot", "restore", "rollback", "publish", "set_owner", "remove"),
    ]
    bulk_buttons = ["suspend", "wake", "remove"]

    def problem_filter(self) -> Q:
        return (
            Q(state=State.FAILED) | HAS_PROBLEM | problems.stuck(Environment) | self.has_full_disk(_has_tier)
        )

    def describe_problem(self, instance: Environment) -> tuple[str, str]:
        if instance.problem:
            return "failed" if instance.state == State.FAILED else "crashed", instance.problem
        return (
            ("full", full) if (full := describe_full_disk(instance)) else super().describe_problem(instance)
        )

    def list_warnings(self, request: HttpRequest, instance: Environment) -> list[str]:
        problem = [f"Its last start went wrong: {instance.problem}"] if instance.problem else []
        return [*problem, *super().list_warnings(request, instance)]

    def prepare_for_exec(self, target: Environment, actor: str) -> None:
        lifecycle.prepare_for_exec(target, actor=actor)

    @admin.display(description="State", ordering="state")
    def state_label(self, instance: Any) -> str:
        """Return the state's badge, and a second one while a crash is hidden behind that state."""
        crash = state_badge("crashed") if instance.problem and instance.state != State.FAILED else ""
        return format_html("{} {}", state_badge(instance.state), crash)

    def start_times(self, rows: QuerySet[Any]) -> Iterable[tuple[str, timedelta]]:
        """Return how long the last cold start of each recently changed environment took."""
        trace = Change.objects.filter(subject=OuterRef("pk")).order_by("-id")
        activation = trace.filter(source=State.STARTING, target=State.ACTIVE)
        latest = rows.filter(state__in=Environment.live_states).order_by("-changed_at")[:START_SAMPLE_SIZE]
        starts = Environment.objects.filter(pk__in=latest.values("pk")).annotate(
            activation=Subquery(activation.values("id")[:1]),
            active_at=Subquery(activation.values("at")[:1]),
            starting_at=Subquery(trace.filter(id__lt=OuterRef("activation")).values("at")[:1]),
        )
        times = starts.values_list("starting_at", "active_at")
        return [("cold", active_at - starting_at) for starting_at, active_at in times if starting_at]

    def optional_fields(self, instance: Environment) -> dict[str, object]:
        return {
            "last_output": instance.last_logs,
            "address": instance.url,
            "variables": instance.env,
            "next_template": instance.template_id != instance.started_template_id,
            "latest_updates": instance.last_update,
            "schedule": instance.snapshot_every_s,
            "timers": instance.needs_pod,
            "owner": instance.ownership,
            "shared_with": instance.ownership,
            "audit": instance.ownership,
        }

    @admin.display(ordering="public")
    def access(self, environment: Environment) -> str:
        if environment.ownership:
            return format_html('<span title="{}">Personal</span>', environment.ownership)
        return "Public" if environment.public else "Members"

    def owner(self, environment: Environment) -> str:
        return str(environment.ownership)

    def shared_with(self, environment: Any) -> str:
        return ", ".join(environment.ownership.shared_names) or "Nobody"

    def audit(self, environment: Environment) -> str:
        return audit_table(environment.pk)

    def workspace(self, environment: Environment) -> str:
        size, limit = environment.workspace_bytes, environment.disk_limit_bytes
        used = "Not measured yet" if size is None else filesizeformat(size)
        return f"{used} of {filesizeformat(limit)}" if limit and size is not None else used

    def last_output(self, environment: Environment) -> str:
        return preformatted(environment.last_logs)

    def address(self, environment: Any) -> str:
        url, notice = environment.url, runtime_notice(environment.started_template)
        return format_html('{}<p class="text-subtle">{}</p>', link(url, url), notice or "")

    def variables(self, environment: Environment) -> str:
        return ", ".join(sorted(environment.env))

    @admin.display(description="Keep alive")
    def timers(self, environment: Environment) -> str:
        """Return the time left on each idle timer, as text."""
        left = timers.time_left([environment.pk])[environment.pk]
        if None in left.values():
            return "Unknown: Redis cannot be reached"
        return ", ".join(
            f"{activity}: {left[f'{activity}_s']:.0f} s of {environment.ttl_s(activity):g} s left"
            for activity in timers.PREFIXES
        )

    @admin.display(description="Template")
    def running_template(self, environment: Environment) -> str:
        return link_to("catalog_template", environment.started_template_id, str(environment.started_template))

    @admin.display(description="From its next start")
    def next_template(self, environment: Environment) -> str:
        return link_to("catalog_template", environment.template_id, str(environment.template))

    def latest_updates(self, environment: Environment) -> str:
        latest = environment.updates.select_related("template").order_by("-created_at")[:SHOWN_UPDATES]
        shown = [
            {"row": row, "conflicts": list(map(unquote, row.conflicts[:SHOWN_CONFLICTS]))} for row in latest
        ]
        return render_to_string("console/updates_table.html", {"updates": shown})

    @admin.display(description="Snapshot schedule")
    def schedule(self, environment: Environment) -> str:
        return f"Every {environment.snapshot_every_s:g} s, keeping {environment.snapshot_keep}"

    def snapshots(self, environment: Environment) -> str:
        return snapshots_table(source_id=environment.pk)

    @UserAction(
        "Open", when=lambda environment: _is_live(environment) and bool(environment.url), repeatable=True
    )
    def open(self, environment: Environment, scope: Scope) -> str:
        return lifecycle.log_in(environment, scope=scope).url

    run = run_button(
        MinRole.USER, when=lambda environment: environment.state not in (State.FAILED, State.DELETED)
    )
    run_code, restart_context = code_buttons(run)

    @MemberAction(
        "Edit",
        "Its template, variables and secrets apply from its next start, and the rest at once.",
        when=_is_live,
        allows=_is_controlled,
        form=forms.EnvironmentSettingsForm,
    )
    def edit(self, environment: Environment, scope: Scope, **settings: Any) -> Notice:
        lifecycle.update(environment, **settings)
        if settings.keys() & {"template", "env", "secret_env"} and environment.needs_pod:
            way = "restart it" if environment.is_up else "suspend it and wake it"
            return Notice.warning(f"Saved. The app keeps its old template and variables until you {way}.")
        return Notice("Saved.")

    deploy = MemberAction(
        "Deploy",
        "It moves to the new version and starts. If that never gets ready, it goes back to the present one.",
        when=_is_live,
        allows=_is_controlled,
        form=forms.DeployForm,
    ).calls(lifecycle.deploy)

    @UserAction("Keep awake", "Its idle timers start again.", when=lambda environment: environment.needs_pod)
    def keep_alive(self, environment: Environment, scope: Scope) -> None:
        for activity in timers.PREFIXES:
            lifecycle.keep_alive(environment, activity, actor=scope.actor)

    wake = UserAction(
        "Wake",
        "It gets a new pod.",
        when=lambda e: e.state == State.SUSPENDED,
    ).calls(lifecycle.wake)

    retry = UserAction(
        "Retry",
        "It gets a new pod.",
        when=lambda e: e.state == State.FAILED,
    ).calls(lifecycle.retry)

    restart = UserAction(
        "Restart",
        "Its pod is replaced. Its files stay.",
        when=lambda e: e.is_up,
    ).calls(lifecycle.restart)

    suspend = UserAction("Suspend", "Its pod is deleted. Its files stay.", when=lambda e: e.needs_pod).calls(
        lifecycle.suspend
    )

    @UserAction(
        "Share",
        "They can open it, and read and change all of its files.",
        when=lambda environment: _is_live(environment) and bool(environment.ownership_id),
        allows=_is_controlled,
        form=forms.SharingForm,
    )
    def share(self, environment: Environment, scope: Scope, **fields: Any) -> None:
        lifecycle.change_access(environment, scope, **fields)

    @Action(
        "Set owner",
        "Only its owner, those it is shared with and the organization's owners can see it.",
        by=MinRole.OWNER,
        when=lambda environment: _is_live(environment) and not environment.public,
        form=forms.OwnerForm,
    )
    def set_owner(self, environment: Environment, scope: Scope, **fields: Any) -> None:
        lifecycle.change_access(environment, scope, **fields)

    snapshot = MemberAction(
        "Snapshot", "A running app is frozen while its files are read.", when=_has_files, form=SnapshotForm
    ).calls(lifecycle.take_snapshot)

    @MemberAction(
        "Restore",
        "The snapshot replaces all of its files. The present ones are saved first, and kept for three days.",
        when=_has_files,
        allows=_is_controlled,
        form=forms.RestoreForm,
        danger=True,
    )
    def restore(self, environment: Environment, scope: Scope, snapshot_id: str) -> None:
        lifecycle.restore(environment, find_to_start_from(scope, snapshot_id), actor=scope.actor)

    rollback = MemberAction(
        "Roll back",
        "It goes back to its last version that became ready. Files that it has made or changed stay.",
        when=lambda e: _has_files(e) and any(tuple(each) != e.version for each in e.good_versions),
        allows=_is_controlled,
        form=forms.ReplaceForm,
    ).calls(lifecycle.roll_back)

    @MemberAction(
        "Publish",
        "The sibling gets this workspace's files. Those that it has made or changed itself stay.",
        when=_is_live,
        allows=_is_controlled,
        form=forms.PublishForm,
    )
    def publish(self, environment: Environment, scope: Scope, **fields: Any) -> Environment:
        return lifecycle.publish(environment, scope=scope, **fields)

    remove = UserAction(
        "Delete",
        _describe_deletion,
        when=_is_live,
        allows=_is_controlled,
        danger=True,
    ).calls(lifecycle.delete)


SnapshotAdmin.add_button("start_environment", start_button("Start an environment", Environment))
