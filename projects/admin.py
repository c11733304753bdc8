from decimal import Decimal

from django import forms
from django.conf import settings
from django.contrib import admin
from django.contrib.auth import admin as auth_admin
from django.contrib.auth.models import Group, User
from unfold import forms as unfold_forms
from unfold.admin import ModelAdmin
from unfold.widgets import UnfoldAdminTextInputWidget

from kimo.core import money
from kimo.core.console import MoneyField, ReadOnlyAdmin, StateMachineAdmin, console_action
from projects import lifecycle
from projects.models import ApiKey, Member, Organization, Project


class ReasonForm(unfold_forms.BaseDialogForm):
    reason = forms.CharField(required=False, max_length=500, widget=UnfoldAdminTextInputWidget)


class CapForm(unfold_forms.BaseDialogForm):
    spend_cap = MoneyField(required=False, min_value=0)


class CappedAdmin(ReadOnlyAdmin):
    @admin.display(description="Spend cap", ordering="spend_cap")
    def cap(self, owner: Organization | Project) -> str:
        cap = "None" if owner.spend_cap is None else f"{money.written(owner.spend_cap)} {settings.CURRENCY}"
        return f"{cap}. {owner.halt}" if isinstance(owner, Project) and owner.capped else cap

    @console_action(
        "Set spend cap",
        "For each month. When it is reached, all work stops. Leave it empty for no cap.",
        when=lambda _: True,
        form=CapForm,
    )
    def set_cap(self, owner: Organization | Project, actor: str, spend_cap: Decimal | None) -> None:
        if isinstance(owner, Project):
            lifecycle.update_project(owner, actor=actor, spend_cap=spend_cap)
        else:
            lifecycle.update_organization(owner, actor=actor, spend_cap=spend_cap)


@admin.register(Project)
class ProjectAdmin(CappedAdmin, StateMachineAdmin):
    list_display = ["name", "organization", "state_label", "created_at"]
    list_filter = ["state"]
    list_select_related = ["organization"]
    search_fields = ["name", "=id", "organization__name"]
    fields = [
        "id",
        "name",
        "organization",
        "state_label",
        "reason",
        "max_instances_per_team",
        "max_sessions",
        "cap",
        "closes_at",
        "created_at",
    ]
    readonly_fields = fields
    actions_detail = ["set_cap", "disable", "enable"]

    @console_action(
        "Disable",
        "Everything in this project stops, and nothing starts until it is enabled. Its data stays.",
        when=lambda project: project.enabled,
        danger=True,
        form=ReasonForm,
    )
    def disable(self, project: Project, actor: str, reason: str) -> None:
        lifecycle.disable_project(project, actor=actor, reason=reason)

    @console_action("Enable", "Its environments wake on their next request.", when=lambda p: not p.enabled)
    def enable(self, project: Project, actor: str) -> None:
        lifecycle.enable_project(project, actor=actor)


@admin.register(Organization)
class OrganizationAdmin(CappedAdmin):
    list_display = ["name", "id", "max_sessions", "cap", "created_at"]
    fields = readonly_fields = [*list_display, "billing_details"]
    actions_detail = ["set_cap"]
    search_fields = ["name", "=id"]


@admin.register(Member)
class MemberAdmin(ReadOnlyAdmin):
    list_display = fields = readonly_fields = ["user", "organization", "role", "created_at"]
    list_select_related = ["user", "organization"]
    search_fields = ["user__username", "organization__name"]


@admin.register(ApiKey)
class ApiKeyAdmin(ReadOnlyAdmin):
    list_display = ["name", "hint", "organization", "project", "staff", "created_at", "revoked_at"]
    list_select_related = ["organization", "project"]
    search_fields = ["name", "=id", "organization__name"]
    fields = readonly_fields = ["id", "member", *list_display]
    actions_detail = ["revoke"]

    @console_action(
        "Revoke", "The key stops working at once, for good.", when=lambda key: not key.revoked_at, danger=True
    )
    def revoke(self, key: ApiKey, actor: str) -> None:
        lifecycle.revoke_keys(ApiKey.objects.filter(pk=key.pk))


admin.site.unregister([User, Group])


@admin.register(User)
class UserAdmin(auth_admin.UserAdmin, ModelAdmin):
    form = unfold_forms.UserChangeForm
    add_form = unfold_forms.UserCreationForm
    change_password_form = unfold_forms.AdminPasswordChangeForm


@admin.register(Group)
class GroupAdmin(auth_admin.GroupAdmin, ModelAdmin):
    pass
