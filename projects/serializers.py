from typing import Any

from rest_framework import serializers

from kimo.core.api.fields import (
    ChoiceField,
    ExpiryInput,
    Filters,
    Input,
    MomentField,
    MoneyField,
    NameField,
    NamesField,
    OrNullField,
)
from projects.models import ApiKey, Member, Organization, Project

MAX_DETAIL_LINES = 20


class MaxSessionsField(serializers.IntegerField):
    def __init__(self, **kwargs: Any) -> None:
        super().__init__(min_value=0, max_value=10**6, required=False, allow_null=True, **kwargs)


class AmountField(serializers.FloatField):
    """One limit of a quota that need not be a whole number."""

    def __init__(self) -> None:
        super().__init__(required=False, allow_null=True)

    def to_internal_value(self, data: Any) -> float:
        if not 0 <= (amount := super().to_internal_value(data)) <= 10**9:
            raise serializers.ValidationError("Must be a number from 0 to 1,000,000,000.")
        return amount


class SpendCapField(MoneyField):
    def __init__(self) -> None:
        super().__init__(required=False, allow_null=True, help_text="Monthly. Reaching it stops all work.")


class QuotaInput(Input):
    workloads = serializers.IntegerField(min_value=0, max_value=10**9, required=False, allow_null=True)
    cpu = AmountField()
    memory_mib = serializers.IntegerField(min_value=0, max_value=10**12, required=False, allow_null=True)
    storage_gib = AmountField()


class QuotaSerializer(serializers.Serializer):
    workloads = serializers.IntegerField(allow_null=True)
    cpu = serializers.FloatField(allow_null=True)
    memory_mib = serializers.IntegerField(allow_null=True)
    storage_gib = serializers.FloatField(allow_null=True)


class TenancySerializer(serializers.ModelSerializer):
    spend_cap = SpendCapField()
    quota = QuotaSerializer(help_text="Null means no limit.")


class ConfirmationInput(Input):
    confirm = NameField(required=False)


class ConfirmationQuery(Filters):
    confirm = NameField(help_text="Its name, which is required here or in the body.")


class OrganizationListQuery(Filters):
    deleted = serializers.BooleanField(help_text="List the deleted ones instead.")


class ProjectsField(NamesField):
    def __init__(self) -> None:
        super().__init__(required=False, allow_null=True, help_text="Limits them to these. Null means all.")


class OrganizationInput(Input):
    name = NameField()
    max_sessions = MaxSessionsField(help_text="How many sessions may be live at once. Staff only.")
    quota = QuotaInput(required=False, allow_null=True, help_text="The limits to change. Staff only.")
    spend_cap = SpendCapField()
    billing_details = serializers.CharField(
        required=False, allow_blank=True, max_length=1000, help_text="For invoices: an address, a tax number."
    )

    def validate_billing_details(self, text: str) -> str:
        if len(lines := text.splitlines()) > MAX_DETAIL_LINES:
            raise serializers.ValidationError(f"Can have {MAX_DETAIL_LINES} lines at most.")
        return "\n".join(lines)


class OrganizationSerializer(TenancySerializer):
    class Meta:
        model = Organization
        fields = (
            *("id", "name", "quota", "max_sessions", "spend_cap", "billing_details"),
            *("created_at", "delete_at", "deleted_at"),
        )


class RoleInput(Input):
    role = ChoiceField(Member.Role.values, required=False)
    projects = ProjectsField()


class MemberInput(Input):
    email = serializers.EmailField(max_length=150)
    role = ChoiceField(Member.Role.values, default=Member.Role.MEMBER)
    projects = ProjectsField()
    organization = serializers.CharField(required=False, help_text="Staff only.")


class MemberSerializer(serializers.ModelSerializer):
    email = serializers.CharField(source="user.email")
    projects = serializers.ListField(source="project_ids", child=serializers.CharField(), allow_null=True)
    from_rule = serializers.BooleanField(source="is_from_rule", help_text="Whether sign-in rules manage it.")

    class Meta:
        model = Member
        fields = ("id", "organization", "email", "role", "projects", "from_rule", "created_at")


class KeyInput(ExpiryInput):
    name = NameField(default="unnamed")
    organization = serializers.CharField(required=False, help_text="Staff only.")
    project = NameField(required=False, allow_null=True, help_text="Limits the key to one project.")
    only = ChoiceField(["", *ApiKey.Only.values], default="", help_text="Limits the key to this resource.")
    member = serializers.CharField(required=False, help_text="The key has their role, until they leave.")
    staff = serializers.BooleanField(default=False, help_text="Staff only.")

    def validate(self, key: dict[str, Any]) -> dict[str, Any]:
        if key["only"] and not key.get("project"):
            raise serializers.ValidationError({"project": f"Name the project whose {key['only']} it is for."})
        return super().validate(key)


class KeyQuery(Filters):
    project = NameField()


class KeySerializer(serializers.ModelSerializer):
    role = serializers.ChoiceField(Member.Role.choices)
    only = serializers.ChoiceField(["", *ApiKey.Only.values])
    created_by = OrNullField()

    class Meta:
        model = ApiKey
        fields: tuple[str, ...] = (
            *("id", "name", "organization", "project", "only", "member", "role", "staff"),
            *("hint", "created_by", "created_at", "expires_at", "last_used_at", "revoked_at"),
        )


class NewKeySerializer(KeySerializer):
    secret = serializers.CharField(help_text="Shown only in this response.")

    class Meta(KeySerializer.Meta):
        fields = (*KeySerializer.Meta.fields, "secret")


class MeSerializer(serializers.Serializer):
    key = serializers.CharField(source="id")
    organization = serializers.CharField(source="organization_id")
    project = serializers.CharField(source="project_id", allow_null=True)
    only = serializers.ChoiceField(["", *ApiKey.Only.values])
    role = serializers.ChoiceField(Member.Role.choices)
    staff = serializers.BooleanField()
    user = serializers.CharField(source="member", allow_null=True, help_text="Whose key it is.")
    expires_at = serializers.DateTimeField(allow_null=True)


class ProjectUpdate(Input):
    name = NameField()
    max_instances_per_team = serializers.IntegerField(
        min_value=1, max_value=10**6, required=False, allow_null=True
    )
    max_sessions = MaxSessionsField(help_text="How many sessions may be live at once.")
    quota = QuotaInput(required=False, allow_null=True, help_text="The limits to change. Owners only.")
    spend_cap = SpendCapField()
    closes_at = MomentField(required=False, allow_null=True, help_text="All instances end by this time.")


class ProjectInput(ProjectUpdate):
    template = serializers.CharField(required=False, help_text="Also makes the project's first environment.")


class ReasonInput(Input):
    reason = serializers.CharField(default="", allow_blank=True, max_length=500)


class RequiredReasonInput(Input):
    reason = serializers.CharField(max_length=500)


class ProjectListQuery(Filters):
    enabled = serializers.BooleanField(source="state")

    def validate_enabled(self, enabled: bool) -> str:
        return Project.State.ENABLED if enabled else Project.State.DISABLED


class ProjectSerializer(TenancySerializer):
    enabled = serializers.BooleanField()
    capped = serializers.BooleanField(help_text="Whether its own or its organization's spend cap is reached.")

    class Meta:
        model = Project
        fields = (
            *("id", "organization", "name", "enabled", "reason", "max_instances_per_team", "max_sessions"),
            *("quota", "spend_cap", "capped", "closes_at", "created_at", "delete_at"),
        )


class QuotaUseSerializer(serializers.Serializer):
    quota = QuotaSerializer(help_text="Null means no limit.")
    used = QuotaSerializer()
