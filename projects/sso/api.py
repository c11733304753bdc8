import re
from typing import Any

from drf_spectacular.utils import extend_schema
from rest_framework import serializers
from rest_framework.request import Request
from rest_framework.response import Response

from kimo.core.api.fields import ChoiceField, Input, OrNullField
from projects.auth import HasKey, IsOwner, IsStaff
from projects.models import Member
from projects.serializers import ProjectsField
from projects.sso import lifecycle
from projects.sso.models import SignInRule
from projects.views import ResourceViewSet


class SignInRuleInput(Input):
    organization = serializers.CharField(required=False)
    group = serializers.CharField(
        max_length=255, required=False, help_text="Exactly as the provider names it."
    )
    domain = serializers.CharField(max_length=255, required=False, help_text="Subdomains do not match.")
    role = ChoiceField(Member.Role.values, default=Member.Role.USER)
    projects = ProjectsField()

    def validate_domain(self, typed: str) -> str:
        if not re.fullmatch(
            r"[\w-]+(\.[\w-]+)+", domain := typed.lower().removeprefix("*@").removeprefix("@")
        ):
            raise serializers.ValidationError("Must be a domain, such as example.com.")
        return domain

    def validate(self, rule: dict[str, Any]) -> dict[str, Any]:
        if not rule.keys() & {"group", "domain"}:
            raise serializers.ValidationError({"group": "Give this, a `domain`, or both."})
        return rule


class SignInRuleSerializer(serializers.ModelSerializer):
    group = OrNullField()
    domain = OrNullField()
    projects = serializers.ListField(source="project_ids", child=serializers.CharField(), allow_null=True)

    class Meta:
        model = SignInRule
        fields = ("id", "organization", "group", "domain", "role", "projects", "created_at")


class SignInRules(ResourceViewSet):
    """A sign-in rule makes members of those who sign in with a group or an email domain.

    Only staff make one, since an organization could otherwise enrol, and so list, everyone who signs in.
    """

    queryset = SignInRule.objects.all()
    serializer_class = SignInRuleSerializer

    def get_permissions(self) -> list[HasKey]:
        return [IsStaff() if self.action == "create" else IsOwner()]

    @extend_schema(request=SignInRuleInput)
    def create(self, request: Request) -> Response:
        body = self.parse_body(SignInRuleInput)
        organization = self.get_organization(body)
        body.pop("organization", None)
        return self.respond(lifecycle.create_rule(organization, **body), 201)

    def destroy(self, request: Request, id: str) -> Response:
        """Delete the rule, and remove the members whom no other rule admits."""
        return self.run_action(lifecycle.delete_rule)
