from collections.abc import Iterable
from datetime import timedelta
from typing import Any
from urllib.parse import unquote

from django.contrib import admin
from django.db.models import OuterRef, Q, QuerySet, Subquery
from django.template.defaultfilters import filesizeformat
from django.template.loader import render_to_string
from django.utils.html import format_html

from environments.catalog.pods import runtime_notice
from environments.kinds.workspaces import lifecycle, serializers, timers
from environments.kinds.workspaces.launches import admin as launch_admin  # noqa: F401 (it registers its page)
from environments.kinds.workspaces.models import Environment
from environments.snapshots.admin import snapshots_table
from environments.snapshots.models import Snapshot
from environments.workloads.admin import START_SAMPLE_SIZE, WorkloadAdmin, WorkloadCreation
from kimo.console import forms, problems
from kimo.console.actions import Action, MemberAction, UserAction
from kimo.console.display import link, link_to, preformatted
from kimo.core.errors import Invalid
from kimo.core.models import Change
from projects import people
from projects.access import MinRole, Scope
from projects.lifecycle import record_staff_entry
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


class NewEnvironment(WorkloadCreation):
    serializer_class = serializers.EnvironmentInput
    name = forms.TextField(required=False)
    app_ttl_s = forms.TextField(
        label="Sleeps after", required=False, help_text="With no visit for this long: 15m, 2h."
    )
    env = forms.EnvLinesField(label="Variables")
    secret_env = forms.EnvLinesField(label="Secrets", help_text="They are stored encrypted, and never shown.")
    owner = forms.TextField(required=False, help_text='Type "me" to keep it from the other members.')
    public = forms.SwitchField(help_text="Whoever knows its address can open it. Otherwise only members can.")

    def create(self, **body: Any) -> Environment:
        if "app_ttl_s" in body:
            body["agent_ttl_s"] = body["app_ttl_s"]  # It sleeps only when both have run out.
        project = self.find_project(body.pop("project"))
        body["people"] = people.choose_for_new(self.scope, project, body.pop("owner", None), ())
        return lifecycle.create(project, actor=self.scope.actor, **body)


class SharingForm(forms.ConsoleForm):
    serializer_class = serializers.SharingInput

    shared_with = forms.TextareaField(
        label="Members", required=False, help_text="One email address on each line."
    )

    @classmethod
    def initial_for(cls, instance: Any) -> dict[str, Any]:
        return {"shared_with": "\n".join(instance.ownership.shared_names if instance.ownership else ())}

    def body(self) -> dict[str, Any]:
        return self.cleaned_data


class OwnerForm(forms.ConsoleForm):
    serializer_class = serializers.OwnerInput

    owner = forms.TextField(
        required=False, help_text="A member's email. Empty gives the whole project access."
    )

    @classmethod
    def initial_for(cls, instance: Any) -> dict[str, Any]:
        return {"owner": instance.ownership or ""}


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
    seen_by = MinRole.USER
    fields_seen_by = dict.fromkeys(
        [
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
    list_filter = [*WorkloadAdmin.list_filter, "public"]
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
        *("running_template", "next_template", "cost", "keep_alive", "latest_updates", "schedule"),
        *("workspace", "snapshots", "created_at", "audit"),
    ]
    actions_detail = [
        *("open", "wake", "retry", "restart", "suspend", "share", "set_owner"),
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

    @UserAction("Open", when=_is_live)
    def open(self, environment: Environment, scope: Scope) -> str:
        return lifecycle.log_in(environment, scope=scope).url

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
        form=SharingForm,
    )
    def share(self, environment: Environment, scope: Scope, **fields: Any) -> None:
        lifecycle.change_access(environment, scope, **fields)

    @Action(
        "Set owner",
        "Only its owner, those it is shared with and the organization's owners can see it.",
        by=MinRole.OWNER,
        when=lambda environment: _is_live(environment) and not environment.public,
        form=OwnerForm,
    )
    def set_owner(self, environment: Environment, scope: Scope, **fields: Any) -> None:
        lifecycle.change_access(environment, scope, **fields)

    snapshot = MemberAction(
        "Snapshot", "A running app is frozen while its files are read.", when=_has_files
    ).calls(lifecycle.take_snapshot)

    @MemberAction(
        "Restore",
        "The snapshot replaces all of its files. The present ones are saved first, and kept for three days.",
        when=_has_files,
        allows=_is_controlled,
        form=RestoreForm,
    )
    def restore(self, environment: Environment, scope: Scope, snapshot_id: str) -> None:
        visible = scope.restrict(Snapshot.objects.filter(organization=environment.organization_id))
        if not (snapshot := visible.filter(pk=snapshot_id).first()):
            raise Invalid.field("snapshot_id", "Its organization has no such snapshot.")
        record_staff_entry(scope, snapshot.source_id)
        lifecycle.restore(environment, snapshot, actor=scope.actor)

    rollback = MemberAction(
        "Roll back",
        "It goes back to its last version that became ready. Files that it has made or changed stay.",
        when=lambda e: _has_files(e) and any(tuple(each) != e.version for each in e.good_versions),
        allows=_is_controlled,
    ).calls(lifecycle.roll_back)

    @MemberAction(
        "Publish",
        "The sibling gets this workspace's files. Those that it has made or changed itself stay.",
        when=_is_live,
        allows=_is_controlled,
        form=PublishForm,
    )
    def publish(self, environment: Environment, scope: Scope, **fields: Any) -> Environment:
        return lifecycle.publish(environment, scope=scope, **fields)

    remove = UserAction(
        "Delete",
        "Its pod and its files are removed, for good.",
        when=_is_live,
        allows=_is_controlled,
        danger=True,
    ).calls(lifecycle.delete)
