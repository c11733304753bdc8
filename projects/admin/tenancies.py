"""The console's pages for organizations and projects."""

from typing import Any

from django.conf import settings
from django.contrib import admin
from django.db.models import Q, QuerySet
from django.http import HttpRequest
from django.utils import timezone
from django.utils.html import format_html_join

from kimo.console import forms, inputs
from kimo.console.actions import Action
from kimo.console.display import state_badge
from kimo.console.model_admins import ConsoleAdmin, StateMachineAdmin
from kimo.core import money
from kimo.core.errors import Invalid
from projects import lifecycle, quotas, serializers
from projects.access import MinRole, Scope
from projects.admin.full_quotas import QUOTA_LABELS, describe_full, find_full_ids
from projects.deletion import lifecycle as deletion
from projects.models import DEFAULT_PROJECT, Member, Organization, Project
from projects.webhooks.audit_table import audit_table

CAP_HELP = "The cap is monthly. When it is reached, all work stops. Leave it empty for no cap."


MAX_MEMBERS_SHOWN = 50


class LimitsForm(forms.SettingsForm):
    """Edits the four parts of a quota as fields of their own, beside any other settings."""

    def prepare(self) -> None:
        parts = {f"quota.{name}": inputs.TextField(label) for name, label in QUOTA_LABELS.items()}
        self.fields = parts | self.fields
        self.initial = {f"quota.{name}": f"{limit:.12g}" for name, limit in self.instance.quota.items()}


class ConfirmationForm(forms.ConsoleForm):
    serializer_class = serializers.ConfirmationInput

    confirm = inputs.TextField(required=True, label="Type its name")


class TenancyAdmin(ConsoleAdmin):
    """What the pages of an organization and of a project both have."""

    seen_by = MinRole.PROJECT_MEMBER

    def optional_fields(self, instance: Organization | Project) -> dict[str, object]:
        return {"deletion": instance.delete_at}

    def deletion(self, tenancy: Organization | Project) -> str:
        if tenancy.deleted_at:
            return f"It was deleted at {tenancy.deleted_at:%Y-%m-%d %H:%M} UTC. Only its invoices are left."
        return f"It will be deleted with all its data at {tenancy.delete_at:%Y-%m-%d %H:%M} UTC."

    @admin.display(description="Quota")
    def quota_use(self, tenancy: Organization | Project) -> str:
        """Return a line for each part of the quota, with how much of it is in use."""
        used, quota = quotas.count_for(tenancy)._asdict(), tenancy.quota
        lines = (
            (
                label,
                f"{round(used[name], 2):.12g}",
                f"of {quota[name]:.12g}" if name in quota else "with no limit",
            )
            for name, label in QUOTA_LABELS.items()
        )
        return format_html_join("", "<p>{}: {} {}</p>", lines)

    def list_warnings(self, request: HttpRequest, instance: Organization | Project) -> list[str]:
        return [
            each for each in (instance.delete_at and self.deletion(instance), describe_full(instance)) if each
        ]

    def audit(self, tenancy: Organization | Project) -> str:
        return audit_table(tenancy.pk)

    @admin.display(description="Spend cap", ordering="spend_cap")
    def cap(self, owner: Organization | Project) -> str:
        """Return the spend cap as text and, for a project that is capped, why it is halted."""
        cap = (
            "None"
            if owner.spend_cap is None
            else f"{money.format_amount(owner.spend_cap)} {settings.CURRENCY}"
        )
        return f"{cap}. {owner.halt_reason}" if isinstance(owner, Project) and owner.capped else cap


def delete_action(**options: Any) -> Any:
    question = (
        "Everything in it stops now. After a grace period its environments, sessions, instances, volumes and "
        "snapshots are removed with all their files, for good. Invoices stay."
    )
    action = Action("Delete", question, by=MinRole.OWNER, form=ConfirmationForm, danger=True, **options)
    return action.calls(deletion.schedule)


def undelete_action() -> Any:
    return Action(
        "Cancel deletion",
        "It is kept. Its environments wake on their next request.",
        by=MinRole.OWNER,
        when=lambda tenancy: bool(tenancy.delete_at and tenancy.delete_at > timezone.now()),
    ).calls(deletion.cancel)


class NewProjectForm(forms.CreateForm):
    serializer_class = serializers.ProjectInput
    name = inputs.TextField(
        required=True,
    )
    spend_cap = inputs.TextField(help_text=CAP_HELP)

    def __init__(self, data: Any, scope: Scope, organization: Organization | None) -> None:
        super().__init__(data, scope, organization)
        if scope.with_role(MinRole.OWNER).is_empty and not scope.staff:
            del self.fields["spend_cap"]

    def create(self, **body: Any) -> Project:
        if "spend_cap" in body and not self.scope.has_role(MinRole.OWNER):
            raise Invalid.field("spend_cap", "Only an owner of this organization may set it.")
        return lifecycle.create_project(self.organization, actor=self.scope.actor, **body)


class ProjectSettingsForm(forms.SettingsForm):
    serializer_class = serializers.ProjectUpdate
    name = inputs.TextField(
        required=True,
    )
    closes_at = inputs.TextField(help_text="When its instances end. In UTC: 2030-01-31 18:00.")


class ProjectLimitsForm(LimitsForm):
    serializer_class = serializers.ProjectUpdate

    max_sessions = inputs.TextField()
    max_instances_per_team = inputs.TextField()
    spend_cap = inputs.TextField(help_text=CAP_HELP)


@admin.register(Project)
class ProjectAdmin(TenancyAdmin, StateMachineAdmin):
    icon, sidebar = "folder", ("Tenants", 20)
    about = "A project groups workloads, and can have limits and a spend cap of its own."
    create_form, created_by = NewProjectForm, MinRole.MEMBER
    list_display = ["name", "organization", "state_label", "cap", "created_at"]
    list_select_related = ["organization"]
    search_fields = ["name", "=id", "organization__name"]
    fields = [
        *("id", "name", "organization", "state_label", "deletion", "reason", "quota_use"),
        *("max_instances_per_team", "max_sessions", "cap", "closes_at", "created_at", "audit"),
    ]
    buttons = ["edit", "set_limits", "enable", "undelete"]
    more_buttons = ["disable", "remove"]

    def rows(self, scope: Scope) -> QuerySet[Any]:
        return super().rows(scope).filter(deleted_at=None)

    @admin.display(description="State", ordering="state")
    def state_label(self, instance: Any) -> str:
        return state_badge("deleting" if instance.delete_at else instance.state)

    def problem_filter(self) -> Q:
        is_halted = Q(state=Project.State.DISABLED) | Q(capped_until__gt=timezone.now()) | ~Q(delete_at=None)
        return is_halted | Q(pk__in=find_full_ids(Project))

    def describe_problem(self, instance: Project) -> tuple[str, str]:
        """Return the state and reason for a project that is capped, full, disabled or being deleted."""
        if instance.delete_at:
            return "deleting", self.deletion(instance)
        if not instance.enabled:
            return super().describe_problem(instance)
        return ("capped", str(instance.halt_reason)) if instance.capped else ("full", describe_full(instance))

    edit = Action(
        "Edit", "Without a closing time, it stays open.", by=MinRole.MEMBER, form=ProjectSettingsForm
    ).calls(lifecycle.update_project)
    set_limits = Action(
        "Set limits", "An empty field means no limit.", by=MinRole.OWNER, form=ProjectLimitsForm
    ).calls(lifecycle.update_project)
    remove = delete_action(when=lambda project: not project.delete_at and project.name != DEFAULT_PROJECT)
    undelete = undelete_action()

    disable = Action(
        "Disable",
        "Everything in this project stops, and nothing starts until it is enabled. Its data stays.",
        when=lambda project: project.enabled,
        danger=True,
        form=forms.ReasonForm,
    ).calls(lifecycle.disable_project)

    enable = Action(
        "Enable",
        "Its environments wake on their next request.",
        when=lambda project: not project.enabled,
        form=forms.ReasonForm,
    ).calls(lifecycle.enable_project)


class NewOrganizationForm(forms.CreateForm):
    serializer_class = serializers.OrganizationInput
    is_in_an_organization = False
    name = inputs.TextField(
        required=True,
    )
    spend_cap = inputs.TextField(help_text=CAP_HELP)

    def create(self, **body: Any) -> Organization:
        return lifecycle.create_organization(actor=self.scope.actor, **body)


class OrganizationForm(forms.SettingsForm):
    serializer_class = serializers.OrganizationInput
    name = inputs.TextField(required=True)
    billing_details = inputs.TextareaField(help_text="For invoices: an address, a tax number.")


class SpendCapForm(forms.SettingsForm):
    serializer_class = serializers.OrganizationInput
    spend_cap = inputs.TextField()


class QuotaForm(LimitsForm):
    serializer_class = serializers.OrganizationInput
    max_sessions = inputs.TextField()


@admin.register(Organization)
class OrganizationAdmin(TenancyAdmin):
    icon, sidebar = "apartment", ("Tenants", 10)
    about = "An organization owns members, keys, templates and projects, and gets one invoice a month."
    create_form = NewOrganizationForm
    list_display = ["name", "id", "max_sessions", "cap", "created_at"]
    list_filter = ["created_at"]
    search_fields = ["name", "=id"]
    fields = ["name", "id", "deletion", "quota_use", *list_display[2:], "billing_details", "audit"]
    buttons = ["edit", "set_cap", "set_quota", "undelete"]
    more_buttons = ["remove"]
    sections = ["console/members.html"]
    fields_seen_by = {"audit": MinRole.MEMBER}

    def problem_filter(self) -> Q:
        return Q(pk__in=find_full_ids(Organization)) | Q(delete_at__isnull=False, deleted_at=None)

    def describe_problem(self, instance: Organization) -> tuple[str, str]:
        return (
            ("deleting", self.deletion(instance)) if instance.delete_at else ("full", describe_full(instance))
        )

    def page_context(self, request: HttpRequest, instance: Organization) -> dict[str, Any]:
        """Return the organization's first members with their buttons, if the user may see its members."""
        members: Any = self.admin_site.get_model_admin(Member)
        if not members.reading_scope(request).has_role(MinRole.OWNER, instance.pk):
            return {}
        rows = instance.members.select_related("user").order_by("user__username")[:MAX_MEMBERS_SHOWN]
        may_change = members.scope(request, MinRole.OWNER, "change").has_role(MinRole.OWNER, instance.pk)
        names = ("change_role", "remove") if may_change else ()
        return {
            "members": [(each, [members.render_button(name, each) for name in names]) for each in rows],
            "all_members": members.url("changelist", organization=instance.pk),
            "add_member": members.has_add_permission(request)
            and members.url("add", organization=instance.pk),
        }

    edit = Action(
        "Edit", "Invoices that are finalized stay as they are.", by=MinRole.OWNER, form=OrganizationForm
    ).calls(lifecycle.update_organization)

    set_cap = Action(
        "Set spend cap",
        CAP_HELP,
        by=MinRole.OWNER,
        form=SpendCapForm,
    ).calls(lifecycle.update_organization)

    set_quota = Action(
        "Set quota", "What it may run and store at once. An empty field means no limit.", form=QuotaForm
    ).calls(lifecycle.update_organization)

    remove = delete_action(when=lambda organization: not organization.delete_at)
    undelete = undelete_action()
