"""The console's pages for API keys."""

from typing import Any

from django.contrib import admin
from django.contrib.auth.models import User
from django.db.models import Q, QuerySet
from django.shortcuts import get_object_or_404
from django.utils import timezone

from kimo.console import forms, inputs
from kimo.console.actions import Action
from kimo.console.display import state_badge
from kimo.console.filters import OrganizationFilter, ProjectFilter
from kimo.console.model_admins import ConsoleAdmin
from kimo.console.results import OneTimeSecret
from projects import lifecycle, serializers
from projects.access import MinRole, Scope
from projects.models import ApiKey

NOBODY = "nobody"


class NewKeyForm(forms.CreateForm):
    serializer_class = serializers.KeyInput
    name = inputs.TextField(required=True)
    member = inputs.SelectField(help_text="The key has their role, until they leave.")
    project = inputs.SelectField(required=False)
    only = inputs.SelectField("For", choices=[("", "Everything"), *ApiKey.Only.choices], required=False)
    ttl = inputs.TextField("Expires after", help_text="Such as 90d. Empty means never.")
    staff = inputs.SwitchField("Staff key", help_text="It may do everything, in every organization.")

    def __init__(self, data: Any, scope: Scope, organization: Any) -> None:
        super().__init__(data, scope, organization)
        # A staff key has every right, so staff who have only some permissions may not make one.
        if not (scope.staff and User.objects.filter(username=scope.username, is_superuser=True).exists()):
            del self.fields["staff"]

    def prepare(self) -> None:
        members = self.organization.members.select_related("user").order_by("user__username")
        people = [(each.pk, str(each)) for each in members]
        self.set_choices(
            "member", [("", "Choose one"), *people, (NOBODY, "Nobody: it has an owner's rights")]
        )
        # The default is the user, who would otherwise keep an owner's key after being removed.
        self.initial["member"] = next((each.pk for each in members if each.user_id == self.scope.user_id), "")
        self.set_choices("project", [("", "All"), *forms.project_choices(self.scope, self.organization)])

    def create(self, **body: Any) -> OneTimeSecret:
        """Create the API key, and return its secret to be shown once."""
        key = ApiKey(
            organization=self.organization, name=body["name"], only=body["only"], staff=body["staff"]
        )
        key.expires_at, key.created_by = body.get("expires_at"), self.scope.actor
        if "project" in body:
            key.project = self.find_project(body["project"])
        if body["member"] != NOBODY:
            key.member = get_object_or_404(self.organization.members, pk=body["member"])
        return OneTimeSecret(f"The key {key}", lifecycle.create_key(key), "Kimo keeps only its hash.")


class KeyStateFilter(admin.SimpleListFilter):
    title = parameter_name = "state"

    def lookups(self, request: Any, model_admin: Any) -> Any:
        return [(state, state.capitalize()) for state in ("active", "expired", "revoked")]

    def queryset(self, request: Any, queryset: QuerySet[Any]) -> QuerySet[Any]:
        revoked, expired = Q(revoked_at__isnull=False), Q(expires_at__lte=timezone.now())
        conditions = {"active": ~revoked & ~expired, "expired": ~revoked & expired, "revoked": revoked}
        return queryset.filter(conditions.get(self.value() or "", Q()))


@admin.register(ApiKey)
class ApiKeyAdmin(ConsoleAdmin):
    icon, sidebar = "key", ("Tenants", 40)
    about = "A key lets a program or an SDK work in the organization. `kimo login` makes one for yourself."
    create_form = NewKeyForm
    seen_by, created_by = MinRole.USER, MinRole.OWNER
    list_display = ["name", "hint", "organization", "state_label", "access", "last_used_at"]
    list_filter = [KeyStateFilter, OrganizationFilter, ProjectFilter, "only"]
    list_select_related = ["organization", "project", "member"]
    search_fields = ["name", "=id", "hint", "organization__name", "project__name"]
    fields = ["id", *list_display, "member", "created_by", "created_at", "expires_at", "revoked_at"]
    buttons = bulk_buttons = ["revoke"]

    def rows(self, scope: Scope) -> QuerySet[Any]:
        """Return the user's own keys, and all but the staff keys where they are an owner. Staff see all."""
        if scope.staff or scope.is_empty:
            return super().rows(scope)
        owned = Q(organization__in=scope.with_role(MinRole.OWNER).organization_ids, staff=False)
        return ApiKey.objects.filter(owned | Q(member__user=scope.user_id))

    @admin.display(description="State")
    def state_label(self, key: ApiKey) -> str:
        return state_badge(key.state)

    @admin.display(description="May work with")
    def access(self, key: ApiKey) -> str:
        if key.project:
            return f"Only the {key.only} of {key.project}" if key.only else f"The project {key.project}"
        return "Everything, as staff" if key.staff else f"The organization, as {key.role}"

    @Action(
        "Revoke",
        "The key stops working at once, permanently.",
        by=MinRole.USER,
        when=lambda key: not key.revoked_at,
        danger=True,
    )
    def revoke(self, key: ApiKey, scope: Scope) -> None:
        lifecycle.revoke_keys(ApiKey.objects.filter(pk=key.pk))
