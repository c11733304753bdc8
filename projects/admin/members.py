"""The console's pages for members."""

from typing import Any

from django.conf import settings
from django.contrib import admin

from kimo.console import forms, inputs
from kimo.console.actions import Action, OwnerAction
from kimo.console.filters import OrganizationFilter
from kimo.console.model_admins import ConsoleAdmin
from kimo.console.results import OneTimeSecret
from projects import lifecycle, passwords, serializers
from projects.access import MinRole, Scope
from projects.models import Member, Project

ROLES_HELP = "A user has only their own environments. A member works with projects. An owner manages it all."


class ProjectLimitForm(forms.ConsoleForm):
    """A form that gives access to all projects, or to those that are ticked."""

    limited = inputs.SwitchField("Only some projects", help_text="Otherwise all, and those made later too.")
    projects = inputs.CheckboxesField()

    def body(self) -> dict[str, Any]:
        """Return the body with `projects` null for no limit. Ticking a project is a limit by itself."""
        body = super().body()
        is_limited = body.pop("limited") or "projects" in body
        return body | {"projects": body.get("projects", []) if is_limited else None}


def project_names(limited: Any) -> str:
    """Return the names of the projects in a member's or a sign-in rule's `project_ids`."""
    projects = Project.objects.filter(pk__in=limited.project_ids or (), deleted_at=None).order_by("name")
    return ", ".join(projects.values_list("name", flat=True))


class RoleForm(forms.SettingsForm, ProjectLimitForm):
    serializer_class = serializers.RoleInput
    field_order = ["role"]
    role = inputs.SelectField(choices=Member.Role.choices, help_text=ROLES_HELP)

    def prepare(self) -> None:
        member = self.instance
        # Projects that are being deleted are listed too, so that a save does not drop them unseen.
        projects = member.organization.projects.filter(deleted_at=None).order_by("name")
        self.set_choices("projects", projects.values_list("pk", "name"))
        limited = member.project_ids is not None
        self.initial = {"role": member.role, "limited": limited, "projects": member.project_ids or []}

    def body(self) -> dict[str, Any]:
        """Return the changes. Switching the limit off lifts it, whatever is still ticked."""
        body = super().body()
        if "limited" in body:
            body["projects"] = self.cleaned_data["projects"] if body.pop("limited") else None
        return body


class NewMemberForm(forms.CreateForm, ProjectLimitForm):
    serializer_class = serializers.MemberInput
    field_order = ["email", "role"]
    email = inputs.TextField(required=True)
    role = inputs.SelectField(choices=Member.Role.choices, initial=Member.Role.MEMBER, help_text=ROLES_HELP)

    def prepare(self) -> None:
        self.set_choices("projects", forms.project_choices(self.scope, self.organization))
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
    about = "A member is a person with a role in an organization."
    create_form = NewMemberForm
    seen_by = created_by = MinRole.OWNER
    list_display = ["person", "organization", "role", "is_limited", "created_at"]
    fields = ["person", "organization", "role", "projects", "source", "created_at"]
    list_filter = ["role", OrganizationFilter]
    list_select_related = ["user", "organization"]
    search_fields = ["user__username", "organization__name"]
    buttons = ["password_link", "change_role", "remove"]

    @admin.display(ordering="user__username")
    def person(self, member: Member) -> str:
        return str(member)

    @admin.display(description="Projects")
    def is_limited(self, member: Member) -> str:
        return "All" if member.project_ids is None else "Some"

    def projects(self, member: Member) -> str:
        return "All" if member.project_ids is None else project_names(member) or "None"

    @admin.display(description="Added")
    def source(self, member: Member) -> str:
        return "By a sign-in rule, which is applied at each sign-in" if member.is_from_rule else "By hand"

    @Action(
        "Password link",
        "Anyone with the link can log in as this member. Hand it over yourself, not through an owner.",
        permission="auth.change_user",
    )
    def password_link(self, member: Member, scope: Scope) -> OneTimeSecret:
        link = passwords.make_link_for_staff(member)
        return OneTimeSecret("Password link", link, "It works once, within a day.")

    change_role = OwnerAction("Change role", "Their keys get the new role too.", form=RoleForm).calls(
        lifecycle.update_member
    )

    remove = OwnerAction(
        "Remove",
        "They lose this organization at once, and their keys and webhooks stop. Their environments stay.",
        danger=True,
    ).calls(lifecycle.remove_member)
