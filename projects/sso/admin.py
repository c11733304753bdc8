from typing import Any

from django.apps import apps
from django.contrib import admin

from kimo.console import forms
from kimo.console.actions import Action
from kimo.console.filters import OrganizationFilter
from kimo.console.links import changelist_url
from kimo.console.model_admins import ConsoleAdmin
from projects.access import MinRole, Scope
from projects.admin.members import PROJECTS_HELP, project_names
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


class NewSignInRuleForm(forms.CreateForm):
    serializer_class = SignInRuleInput

    group = forms.TextField(required=False, help_text="Exactly as the provider names it.")
    domain = forms.TextField(
        label="Email domain", required=False, help_text="With a group too, both must match."
    )
    role = forms.SelectField(choices=Member.Role.choices, initial=Member.Role.USER)
    projects = forms.TextField(required=False, help_text=PROJECTS_HELP)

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
    actions_detail = ["remove"]

    def projects(self, rule: SignInRule) -> str:
        return "All" if rule.project_ids is None else project_names(rule) or "None"

    @Action("Delete", "The members whom no other rule admits are removed now.", by=MinRole.OWNER, danger=True)
    def remove(self, rule: SignInRule, scope: Scope) -> str:
        lifecycle.delete_rule(rule, actor=scope.actor)
        return changelist_url(SignInRule)
