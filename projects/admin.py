from typing import Any

from django.apps import apps
from django.conf import settings
from django.contrib import admin
from django.contrib.auth import admin as auth_admin
from django.contrib.auth.models import Group, User
from django.db.models import Q, QuerySet
from django.shortcuts import get_object_or_404
from django.urls import reverse
from django.utils import timezone
from unfold import forms as unfold_forms

from kimo.console import forms
from kimo.console.actions import Action, MemberAction
from kimo.console.display import state_badge
from kimo.console.filters import OrganizationFilter, ProjectFilter
from kimo.console.links import changelist_url
from kimo.console.model_admins import ConsoleAdmin, StateMachineAdmin
from kimo.console.permissions import MinRole, ScopedAdmin
from kimo.core import money
from projects import lifecycle, passwords, serializers
from projects.access import Scope, UserScope
from projects.models import ApiKey, Member, Organization, Project

CAP_HELP = "The cap is monthly. When it is reached, all work stops. Leave it empty for no cap."


class CappedAdmin(ConsoleAdmin):
    seen_by = MinRole.MEMBER

    @admin.display(description="Spend cap", ordering="spend_cap")
    def cap(self, owner: Organization | Project) -> str:
        """Return the spend cap as text and, for a project that is capped, why it is halted."""
        cap = (
            "None"
            if owner.spend_cap is None
            else f"{money.format_amount(owner.spend_cap)} {settings.CURRENCY}"
        )
        return f"{cap}. {owner.halt_reason}" if isinstance(owner, Project) and owner.capped else cap


class NewProjectForm(forms.CreateForm):
    serializer_class = serializers.ProjectInput
    name = forms.TextField()
    spend_cap = forms.TextField(required=False, help_text=CAP_HELP)

    def create(self, **body: Any) -> Project:
        return lifecycle.create_project(self.organization, actor=self.scope.actor, **body)


class ProjectSettingsForm(forms.SettingsForm):
    serializer_class = serializers.ProjectUpdate
    name = forms.TextField()
    spend_cap = forms.TextField(required=False)
    max_sessions = forms.TextField(required=False)
    max_instances_per_team = forms.TextField(required=False)
    closes_at = forms.TextField(required=False, help_text="When its instances end. In UTC: 2030-01-31 18:00.")


@admin.register(Project)
class ProjectAdmin(CappedAdmin, StateMachineAdmin):
    icon, sidebar = "folder", ("Tenants", 20)
    about = "A project groups workloads, and can have limits and a spend cap of its own."
    create_form, created_by = NewProjectForm, MinRole.MEMBER
    list_display = ["name", "organization", "state_label", "cap", "created_at"]
    list_select_related = ["organization"]
    search_fields = ["name", "=id", "organization__name"]
    fields = [
        *("id", "name", "organization", "state_label", "reason"),
        *("max_instances_per_team", "max_sessions", "cap", "closes_at", "created_at"),
    ]
    actions_detail = ["edit", "disable", "enable"]

    def problem_filter(self) -> Q:
        return Q(state=Project.State.DISABLED) | Q(capped_until__gt=timezone.now())

    def describe_problem(self, instance: Project) -> tuple[str, str]:
        """Return the state and reason to show for a project that is capped or disabled."""
        return (
            ("capped", str(instance.halt_reason)) if instance.enabled else super().describe_problem(instance)
        )

    edit = MemberAction(
        "Edit",
        "An empty field means no limit.",
        form=ProjectSettingsForm,
    ).calls(lifecycle.update_project)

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


class QuotaForm(forms.SettingsForm):
    serializer_class = serializers.OrganizationInput
    max_sessions = forms.TextField(required=False)


@admin.register(Organization)
class OrganizationAdmin(CappedAdmin):
    icon, sidebar = "apartment", ("Tenants", 10)
    about = "An organization owns members, keys, templates and projects, and gets one invoice a month."
    create_form, organization_column = NewOrganizationForm, "pk"
    list_display = ["name", "id", "max_sessions", "cap", "created_at"]
    list_filter = ["created_at"]
    search_fields = ["name", "=id"]
    fields = [*list_display, "billing_details"]
    actions_detail = ["edit", "set_cap", "set_quota"]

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
        "Set quota", "How many sessions may be live at once. Empty means no limit.", form=QuotaForm
    ).calls(lifecycle.update_organization)


class RoleForm(forms.ConsoleForm):
    serializer_class = serializers.RoleInput
    role = forms.SelectField(choices=Member.Role.choices)

    @classmethod
    def initial_for(cls, instance: Any) -> dict[str, Any]:
        return {"role": instance.role}


class NewMemberForm(forms.CreateForm):
    serializer_class = serializers.MemberInput
    email = forms.TextField()
    role = forms.SelectField(choices=Member.Role.choices, initial=Member.Role.MEMBER)

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.fields["email"].help_text = (
            "They are sent a link with which to choose a password."
            if settings.HAS_MAIL_SERVER
            else "Kimo has no mail server, so staff must give them a link with which to choose a password."
        )

    def create(self, **body: Any) -> Member:
        return lifecycle.add_member(self.organization, **body)


@admin.register(Member)
class MemberAdmin(ConsoleAdmin):
    icon, sidebar = "group", ("Tenants", 30)
    about = "A member works with all projects of the organization. An owner also manages people and keys."
    create_form = NewMemberForm
    seen_by = created_by = MinRole.OWNER
    list_display = fields = ["person", "organization", "role", "created_at"]
    list_filter = ["role", OrganizationFilter]
    list_select_related = ["user", "organization"]
    search_fields = ["user__username", "organization__name"]
    actions_detail = ["password_link", "change_role", "remove"]

    @admin.display(ordering="user__username")
    def person(self, member: Member) -> str:
        return str(member)

    @Action(
        "Password link",
        "Anyone with the link can log in as this member. Hand it over yourself, not through an owner.",
        permission="auth.change_user",
    )
    def password_link(self, member: Member, scope: Scope) -> forms.OneTimeSecret:
        link = passwords.make_link_for_staff(member)
        return forms.OneTimeSecret("Password link", link, "It works once, within a day.")

    @Action("Change role", "Their keys get the new role too.", by=MinRole.OWNER, form=RoleForm)
    def change_role(self, member: Member, scope: Scope, role: str) -> str | None:
        lifecycle.change_role(member, role)
        return _get_redirect_if_self(member, scope)

    @Action(
        "Remove",
        "They lose this organization at once, and the keys in their name are revoked. Other keys stay.",
        by=MinRole.OWNER,
        danger=True,
    )
    def remove(self, member: Member, scope: Scope) -> str:
        lifecycle.remove_member(member)
        return _get_redirect_if_self(member, scope) or changelist_url(Member)


def _get_redirect_if_self(member: Member, scope: Scope) -> str | None:
    """Return the front page's URL if users changed their own membership, and so may have lost access."""
    return reverse("admin:index") if scope.is_user(member) else None


class NewKeyForm(forms.CreateForm):
    serializer_class = serializers.KeyInput
    name = forms.TextField()
    member = forms.SelectField(required=False, help_text="The key has their role, until they leave.")
    project = forms.SelectField(required=False)
    only = forms.SelectField(label="For", choices=[("", "Everything"), *ApiKey.Only.choices], required=False)

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        members = self.organization.members.select_related("user").order_by("user__username")
        self.set_choices("member", [("", "Nobody: it has an owner's rights"), *((m.pk, m) for m in members)])
        # The default is the user, who would otherwise keep an owner's key after being removed.
        self.fields["member"].initial = next((m.pk for m in members if self.scope.is_user(m)), "")
        self.set_choices("project", [("", "All"), *self.project_choices()])

    def create(self, **body: Any) -> forms.OneTimeSecret:
        """Create the API key, and return its secret to be shown once."""
        key = ApiKey(organization=self.organization, name=body["name"], only=body["only"])
        if "project" in body:
            key.project = self.find_project(body["project"])
        if "member" in body:
            key.member = get_object_or_404(self.organization.members, pk=body["member"])
        return forms.OneTimeSecret(f"The key {key}", lifecycle.create_key(key), "Kimo keeps only its hash.")


class RevokedFilter(admin.SimpleListFilter):
    title = parameter_name = "state"

    def lookups(self, request: Any, model_admin: Any) -> Any:
        return [("active", "Active"), ("revoked", "Revoked")]

    def queryset(self, request: Any, queryset: QuerySet[Any]) -> QuerySet[Any]:
        return queryset.filter(revoked_at__isnull=self.value() == "active") if self.value() else queryset


@admin.register(ApiKey)
class ApiKeyAdmin(ConsoleAdmin):
    icon, sidebar = "key", ("Tenants", 40)
    about = "A key lets a program, an SDK or the kimo command work in the organization."
    create_form = NewKeyForm
    seen_by = created_by = MinRole.OWNER
    list_display = ["name", "hint", "organization", "state", "access", "created_at"]
    list_filter = [RevokedFilter, OrganizationFilter, ProjectFilter, "only"]
    list_select_related = ["organization", "project", "member"]
    search_fields = ["name", "=id", "hint", "organization__name"]
    fields = ["id", *list_display, "member", "revoked_at"]
    actions_detail = bulk_actions = ["revoke"]

    def rows(self, scope: UserScope) -> QuerySet[Any]:
        """Return the keys that the user may see. Only staff see staff keys."""
        return super().rows(scope) if scope.staff else super().rows(scope).filter(staff=False)

    def state(self, key: ApiKey) -> str:
        return state_badge("revoked" if key.revoked_at else "active")

    @admin.display(description="May work with")
    def access(self, key: ApiKey) -> str:
        if key.project:
            return f"Only the {key.only} of {key.project}" if key.only else f"The project {key.project}"
        return "Everything, as staff" if key.staff else f"The organization, as {key.role}"

    @Action(
        "Revoke",
        "The key stops working at once, permanently.",
        by=MinRole.OWNER,
        when=lambda key: not key.revoked_at,
        danger=True,
    )
    def revoke(self, key: ApiKey, scope: Scope) -> None:
        lifecycle.revoke_keys(ApiKey.objects.filter(pk=key.pk))


admin.site.unregister([User, Group])


@admin.register(User)
class UserAdmin(auth_admin.UserAdmin, ScopedAdmin):
    icon, sidebar = "person", ("Staff", 30)
    form = unfold_forms.UserChangeForm
    add_form = unfold_forms.UserCreationForm
    change_password_form = unfold_forms.AdminPasswordChangeForm

    def formfield_for_dbfield(self, db_field: Any, request: Any, **kwargs: Any) -> Any:
        if db_field.name == "is_staff":  # Django's own text says that nobody else can log in.
            kwargs["help_text"] = "Their permissions apply in every organization. Members do not need this."
        return super().formfield_for_dbfield(db_field, request, **kwargs)


class PermissionAppFilter(admin.SimpleListFilter):
    """Filters groups by the app in which they have a permission."""

    title, parameter_name = "area of its permissions", "area"

    def lookups(self, request: Any, model_admin: Any) -> Any:
        labels = {model._meta.app_label for model in apps.get_models() if admin.site.is_registered(model)}
        return [(label, label) for label in sorted(labels)]

    def queryset(self, request: Any, queryset: QuerySet[Any]) -> QuerySet[Any]:
        groups = Group.objects.filter(permissions__content_type__app_label=self.value())
        return queryset.filter(pk__in=groups) if self.value() else queryset


@admin.register(Group)
class GroupAdmin(auth_admin.GroupAdmin, ScopedAdmin):
    icon, sidebar = "badge", ("Staff", 40)
    about = "A group gives several staff users the same permissions."
    list_filter = [PermissionAppFilter]
