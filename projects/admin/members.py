"""The console's pages for members."""

from typing import Any

from django.conf import settings
from django.contrib import admin
from django.urls import reverse

from kimo.console import forms
from kimo.console.actions import Action
from kimo.console.filters import OrganizationFilter
from kimo.console.links import changelist_url
from kimo.console.model_admins import ConsoleAdmin
from projects import lifecycle, passwords, serializers
from projects.access import MinRole, Scope
from projects.models import Member, Project

NO_PROJECTS = "(none)"
PROJECTS_HELP = f"Their names, with commas between them, or {NO_PROJECTS}. Empty means all."


class ProjectLimitForm(forms.ConsoleForm):
    """A form with a `projects` field that is empty for no limit."""

    def body(self) -> dict[str, Any]:
        body = {"projects": None} | super().body()
        return body | {"projects": []} if body["projects"] == NO_PROJECTS else body


def project_names(limited: Any) -> str:
    """Return the names of the projects in a member's or a sign-in rule's `project_ids`."""
    projects = Project.objects.filter(pk__in=limited.project_ids or (), deleted_at=None).order_by("name")
    return ", ".join(projects.values_list("name", flat=True))


class RoleForm(ProjectLimitForm):
    serializer_class = serializers.RoleInput
    role = forms.SelectField(choices=Member.Role.choices)
    projects = forms.TextField(required=False, help_text=PROJECTS_HELP)

    @classmethod
    def initial_for(cls, instance: Any) -> dict[str, Any]:
        projects = "" if instance.project_ids is None else project_names(instance) or NO_PROJECTS
        return {"role": instance.role, "projects": projects}


class NewMemberForm(ProjectLimitForm, forms.CreateForm):
    serializer_class = serializers.MemberInput
    email = forms.TextField()
    role = forms.SelectField(choices=Member.Role.choices, initial=Member.Role.MEMBER)
    projects = forms.TextField(required=False, help_text=PROJECTS_HELP)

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
    about = "A user has only their own environments. A member works with projects. An owner manages it all."
    create_form = NewMemberForm
    seen_by = created_by = MinRole.OWNER
    list_display = ["person", "organization", "role", "is_limited", "created_at"]
    fields = ["person", "organization", "role", "projects", "source", "created_at"]
    list_filter = ["role", OrganizationFilter]
    list_select_related = ["user", "organization"]
    search_fields = ["user__username", "organization__name"]
    actions_detail = ["password_link", "change_role", "remove"]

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
    def password_link(self, member: Member, scope: Scope) -> forms.OneTimeSecret:
        link = passwords.make_link_for_staff(member)
        return forms.OneTimeSecret("Password link", link, "It works once, within a day.")

    @Action("Change role", "Their keys get the new role too.", by=MinRole.OWNER, form=RoleForm)
    def change_role(self, member: Member, scope: Scope, **fields: Any) -> str | None:
        lifecycle.update_member(member, actor=scope.actor, **fields)
        return _get_redirect_if_self(member, scope)

    @Action(
        "Remove",
        "They lose this organization at once, and their keys and webhooks stop. Their environments stay.",
        by=MinRole.OWNER,
        danger=True,
    )
    def remove(self, member: Member, scope: Scope) -> str:
        lifecycle.remove_member(member, actor=scope.actor)
        return _get_redirect_if_self(member, scope) or changelist_url(Member)


def _get_redirect_if_self(member: Member, scope: Scope) -> str | None:
    """Return the front page's URL if users changed their own membership, and so may have lost access."""
    return reverse("admin:index") if scope.user_id == member.user_id else None
