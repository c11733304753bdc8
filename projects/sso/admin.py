from typing import Any

from django.apps import apps
from django.contrib import admin

from kimo.console import forms, inputs
from kimo.console.actions import OwnerAction
from kimo.console.filters import OrganizationFilter
from kimo.console.model_admins import ConsoleAdmin
from projects.access import MinRole
from projects.admin.members import ROLES_HELP, ProjectLimitForm, project_names
from projects.models import Member
from projects.sso import lifecycle
from projects.sso.api import SignInRuleInput
from projects.sso.models import SignInRule

# These pages of django-allauth are not scoped to organizations, and would show people's secrets.
admin.site.unregister(
    [
        each
        for each in apps.get_models()
        if each.__module__.startswith("allauth.") and admin.site.is_registered(each)
    ]
)


class NewSignInRuleForm(forms.CreateForm, ProjectLimitForm):
    serializer_class = SignInRuleInput
    field_order = ["group", "domain", "role"]

    group = inputs.TextField(help_text="Exactly as the provider names it.")
    domain = inputs.TextField(label="Email domain", help_text="With a group too, both must match.")
    role = inputs.SelectField(choices=Member.Role.choices, initial=Member.Role.USER, help_text=ROLES_HELP)

    def prepare(self) -> None:
        self.set_choices("projects", forms.project_choices(self.scope, self.organization))

    def create(self, **body: Any) -> SignInRule:
        return lifecycle.create_rule(self.organization, **body)


@admin.register(SignInRule)
class SignInRuleAdmin(ConsoleAdmin):
    icon, sidebar = "login", ("Tenants", 35)
    about = "A sign-in rule makes members of those who sign in with a group or an email domain. Staff add it."
    create_form, seen_by = NewSignInRuleForm, MinRole.OWNER
    list_display = ["__str__", "organization", "role", "created_at"]
    list_filter = ["role", OrganizationFilter]
    list_select_related = ["organization"]
    search_fields = ["group", "domain", "=id", "organization__name"]
    fields = ["id", "organization", "group", "domain", "role", "projects", "created_at"]
    buttons = ["remove"]

    def projects(self, rule: SignInRule) -> str:
        return "All" if rule.project_ids is None else project_names(rule) or "None"

    remove = OwnerAction(
        "Delete", "The members whom no other rule admits are removed now.", danger=True
    ).calls(lifecycle.delete_rule)
