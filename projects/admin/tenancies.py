"""The console's pages for organizations and projects."""

from typing import Any

from django.conf import settings
from django.contrib import admin
from django.db.models import Q, QuerySet
from django.utils import timezone
from django.utils.html import format_html_join

from kimo.console import forms
from kimo.console.actions import Action
from kimo.console.display import state_badge
from kimo.console.model_admins import ConsoleAdmin, StateMachineAdmin
from kimo.core import money
from projects import lifecycle, quotas, serializers
from projects.access import MinRole, Scope
from projects.deletion import lifecycle as deletion
from projects.models import DEFAULT_PROJECT, Organization, Project
from projects.webhooks.audit_table import audit_table

CAP_HELP = "The cap is monthly. When it is reached, all work stops. Leave it empty for no cap."


QUOTA_LABELS = {
    "workloads": "Workloads",
    "cpu": "CPUs",
    "memory_mib": "Memory in MiB",
    "storage_gib": "Storage in GiB",
}


class LimitsForm(forms.SettingsForm):
    """Edits the four parts of a quota as fields of their own, beside any other settings."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        parts = {
            f"quota.{name}": forms.TextField(label=label, required=False)
            for name, label in QUOTA_LABELS.items()
        }
        self.fields = parts | self.fields

    @classmethod
    def initial_for(cls, instance: Any) -> dict[str, Any]:
        return super().initial_for(instance) | {
            f"quota.{name}": f"{limit:.12g}" for name, limit in instance.quota.items()
        }

    def body(self) -> dict[str, Any]:
        typed = {name: value or None for name, value in self.cleaned_data.items()}
        return {"quota": {name: typed.pop(f"quota.{name}") for name in QUOTA_LABELS}} | typed


class ConfirmationForm(forms.ConsoleForm):
    serializer_class = serializers.ConfirmationInput

    confirm = forms.TextField(label="Type its name")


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
    question = "All in it stops now. After a grace period, its workloads and their data are removed for good."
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
    name = forms.TextField()
    spend_cap = forms.TextField(required=False, help_text=CAP_HELP)

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if not self.scope.has_role(MinRole.OWNER):
            del self.fields["spend_cap"]

    def create(self, **body: Any) -> Project:
        return lifecycle.create_project(self.organization, actor=self.scope.actor, **body)


class ProjectSettingsForm(forms.SettingsForm):
    serializer_class = serializers.ProjectUpdate
    name = forms.TextField()
    closes_at = forms.TextField(required=False, help_text="When its instances end. In UTC: 2030-01-31 18:00.")


class ProjectLimitsForm(LimitsForm):
    serializer_class = serializers.ProjectUpdate

    max_sessions = forms.TextField(required=False)
    max_instances_per_team = forms.TextField(required=False)
    spend_cap = forms.TextField(required=False, help_text=CAP_HELP)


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
    actions_detail = ["edit", "set_limits", "disable", "enable", "undelete", "remove"]

    def rows(self, scope: Scope) -> QuerySet[Any]:
        return super().rows(scope).filter(deleted_at=None)

    @admin.display(description="State", ordering="state")
    def state_label(self, instance: Any) -> str:
        return state_badge("deleting" if instance.delete_at else instance.state)

    def problem_filter(self) -> Q:
        return Q(state=Project.State.DISABLED) | Q(capped_until__gt=timezone.now()) | ~Q(delete_at=None)

    def describe_problem(self, instance: Project) -> tuple[str, str]:
        """Return the state and reason to show for a project that is capped, disabled or being deleted."""
        if instance.delete_at:
            return "deleting", self.deletion(instance)
        return (
            ("capped", str(instance.halt_reason)) if instance.enabled else super().describe_problem(instance)
        )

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
        "Enable", "Its environments wake on their next request.", when=lambda p: not p.enabled
    ).calls(lifecycle.enable_project)


class NewOrganizationForm(forms.CreateForm):
    serializer_class = serializers.OrganizationInput
    is_in_an_organization = False
    name = forms.TextField()
    spend_cap = forms.TextField(required=False, help_text=CAP_HELP)

    def create(self, **body: Any) -> Organization:
        return lifecycle.create_organization(actor=self.scope.actor, **body)


class OrganizationForm(forms.SettingsForm):
    serializer_class = serializers.OrganizationInput
    name = forms.TextField()
    billing_details = forms.TextareaField(required=False, help_text="For invoices: an address, a tax number.")


class SpendCapForm(forms.SettingsForm):
    serializer_class = serializers.OrganizationInput
    spend_cap = forms.TextField(required=False)


class QuotaForm(LimitsForm):
    serializer_class = serializers.OrganizationInput
    max_sessions = forms.TextField(required=False)


@admin.register(Organization)
class OrganizationAdmin(TenancyAdmin):
    icon, sidebar = "apartment", ("Tenants", 10)
    about = "An organization owns members, keys, templates and projects, and gets one invoice a month."
    create_form = NewOrganizationForm
    list_display = ["name", "id", "max_sessions", "cap", "created_at"]
    list_filter = ["created_at"]
    search_fields = ["name", "=id"]
    fields = ["name", "id", "deletion", "quota_use", *list_display[2:], "billing_details", "audit"]
    actions_detail = ["edit", "set_cap", "set_quota", "undelete", "remove"]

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
