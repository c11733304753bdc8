from collections.abc import Iterable
from datetime import timedelta
from typing import Any
from urllib.parse import unquote

from django.contrib import admin
from django.db.models import OuterRef, Q, QuerySet, Subquery
from django.template.loader import render_to_string
from django.utils.html import format_html

from environments.catalog.pods import runtime_notice
from environments.kinds.workspaces import lifecycle, serializers, timers
from environments.kinds.workspaces.models import Environment
from environments.snapshots.admin import snapshots_table
from environments.snapshots.models import Snapshot
from environments.workloads.admin import START_SAMPLE_SIZE, WorkloadAdmin, WorkloadCreation
from kimo.console import forms, problems
from kimo.console.actions import MemberAction
from kimo.console.display import link, link_to, preformatted
from kimo.core.errors import Invalid
from kimo.core.models import Change
from projects.access import Scope

SHOWN_UPDATES = 5
SHOWN_CONFLICTS = 10
State = Environment.State


def _is_live(environment: Environment) -> bool:
    return environment.state != State.DELETED


def _has_files(environment: Environment) -> bool:
    return _is_live(environment) and environment.revision > 0


class NewEnvironment(WorkloadCreation):
    serializer_class = serializers.EnvironmentInput
    name = forms.TextField(required=False)
    app_ttl_s = forms.TextField(
        label="Sleeps after", required=False, help_text="With no visit for this long: 15m, 2h."
    )
    env = forms.EnvLinesField(label="Variables")
    secret_env = forms.EnvLinesField(label="Secrets", help_text="They are stored encrypted, and never shown.")
    public = forms.SwitchField(help_text="Whoever knows its address can open it. Otherwise only members can.")

    def create(self, **body: Any) -> Environment:
        if "app_ttl_s" in body:
            body["agent_ttl_s"] = body["app_ttl_s"]  # It sleeps only when both have run out.
        return lifecycle.create(self.find_project(body.pop("project")), actor=self.scope.actor, **body)


class PublishForm(forms.ConsoleForm):
    serializer_class = serializers.PublishInput
    to = forms.TextField(label="Sibling's name")
    replace = forms.SwitchField(
        help_text="Also remove or overwrite files that the sibling has made or changed."
    )


class RestoreForm(forms.ConsoleForm):
    serializer_class = serializers.RestoreInput
    snapshot_id = forms.TextField(label="Snapshot's id", help_text="One of the snapshots on this page.")


@admin.register(Environment)
class EnvironmentAdmin(WorkloadAdmin):
    icon, sidebar = "web", ("Workloads", 10)
    about = "An environment is a web app with a disk that lasts. It sleeps when idle, and wakes on a request."
    create_form = NewEnvironment
    sleeping_state = State.SUSPENDED
    list_display = [
        *("name", "organization", "project", "state_label"),
        *("reason", "access", "changed_at", "open_button"),
    ]
    list_filter = [*WorkloadAdmin.list_filter, "public"]
    list_select_related = ["organization", "project"]
    search_fields = ["name", "=id", "=host", "project__name", "organization__name"]
    fields = [
        *("state_label", "reason", "last_output", "address", "access", "id", "organization", "project"),
        *("running_template", "next_template", "cost", "keep_alive", "latest_updates", "schedule"),
        *("snapshots", "created_at"),
    ]
    actions_detail = [
        *("open", "wake", "retry", "restart", "suspend"),
        *("snapshot", "restore", "rollback", "publish", "remove"),
    ]
    bulk_actions = ["suspend", "wake", "remove"]

    def problem_filter(self) -> Q:
        is_crashing = Q(state=State.STARTING) & ~Q(last_logs="")
        return Q(state=State.FAILED) | is_crashing | problems.stuck(Environment)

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
            "next_template": instance.template_id != instance.started_template_id,
            "latest_updates": instance.last_update,
            "schedule": instance.snapshot_every_s,
            "keep_alive": instance.needs_pod,
        }

    @admin.display(ordering="public")
    def access(self, environment: Environment) -> str:
        return "Public" if environment.public else "Members"

    def last_output(self, environment: Environment) -> str:
        return preformatted(environment.last_logs)

    def address(self, environment: Environment) -> str:
        url, notice = environment.url, runtime_notice(environment.started_template)
        return format_html('{}<p class="text-subtle">{}</p>', link(url, url), notice or "")

    def keep_alive(self, environment: Environment) -> str:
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

    @MemberAction("Open", when=_is_live)
    def open(self, environment: Environment, scope: Scope) -> str:
        return lifecycle.log_in(environment, actor=scope.actor).url

    wake = MemberAction(
        "Wake",
        "It gets a new pod.",
        when=lambda e: e.state == State.SUSPENDED,
    ).calls(lifecycle.wake)

    retry = MemberAction(
        "Retry",
        "It gets a new pod.",
        when=lambda e: e.state == State.FAILED,
    ).calls(lifecycle.retry)

    restart = MemberAction(
        "Restart",
        "Its pod is replaced. Its files stay.",
        when=lambda e: e.is_up,
    ).calls(lifecycle.restart)

    suspend = MemberAction(
        "Suspend", "Its pod is deleted. Its files stay.", when=lambda e: e.needs_pod
    ).calls(lifecycle.suspend)

    snapshot = MemberAction(
        "Snapshot", "A running app is frozen while its files are read.", when=_has_files
    ).calls(lifecycle.take_snapshot)

    @MemberAction(
        "Restore",
        "The snapshot replaces all of its files. The present ones are saved first, and kept for three days.",
        when=_has_files,
        form=RestoreForm,
    )
    def restore(self, environment: Environment, scope: Scope, snapshot_id: str) -> None:
        visible = scope.restrict(Snapshot.objects.filter(organization=environment.organization_id))
        if not (snapshot := visible.filter(pk=snapshot_id).first()):
            raise Invalid.field("snapshot_id", "Its organization has no such snapshot.")
        lifecycle.restore(environment, snapshot, actor=scope.actor)

    rollback = MemberAction(
        "Roll back",
        "It goes back to its last version that became ready. Files that it has made or changed stay.",
        when=lambda e: _has_files(e) and any(tuple(each) != e.version for each in e.good_versions),
    ).calls(lifecycle.roll_back)

    publish = MemberAction(
        "Publish",
        "The sibling gets this workspace's files. Those that it has made or changed itself stay.",
        when=_is_live,
        form=PublishForm,
    ).calls(lifecycle.publish)

    remove = MemberAction(
        "Delete", "Its pod and its files are removed, for good.", when=_is_live, danger=True
    ).calls(lifecycle.delete)
