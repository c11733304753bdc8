import math
from typing import Any

from rest_framework import serializers
from rest_framework.serializers import ValidationError

from billing.tiers import get_tier
from environments.catalog import fields
from environments.catalog.definition import Definition
from environments.catalog.models import Template
from environments.catalog.pods import runtime_notice
from kimo.core.api.fields import ChoiceField, DurationField, Input, LabelField, VerbatimField

DEFAULTS = Definition()


class PortSerializer(Input):
    name = LabelField(max_length=15, required=False, help_text="`web` for the first, unless given.")
    port = serializers.IntegerField(min_value=1, max_value=65535)
    protocol = ChoiceField(["http", "tcp"], required=False)
    activity = ChoiceField(["app", "agent"], required=False, help_text="The timer that its traffic feeds.")


class ReadinessSerializer(Input):
    path = fields.PathField(required=False, allow_null=True, help_text="Without one, a TCP connection.")
    port = LabelField(required=False, allow_null=True, help_text="A port's name or number.")
    period_s = DurationField(most=300, required=False)

    def validate_period_s(self, seconds: float) -> int:
        return math.ceil(seconds)  # Kubernetes takes whole seconds.


class RegistryAuthSerializer(Input):
    username = serializers.CharField(max_length=256)
    password = VerbatimField(max_length=16384)


class DefinitionSerializer(Input):
    image = serializers.RegexField(
        r"^\S+\Z",
        max_length=512,
        required=False,
        allow_null=True,
        error_messages={"invalid": "An image's name has no spaces."},
    )
    command = fields.CommandField(required=False)
    files = fields.FilesField(required=False)
    env = fields.VariablesField(required=False)
    ports = serializers.ListField(child=PortSerializer(), max_length=16, required=False)
    readiness = ReadinessSerializer(required=False, allow_null=True)
    quiet_paths = serializers.ListField(child=fields.PathField(), max_length=32, required=False)
    tier = serializers.IntegerField(required=False)
    egress = fields.EgressField(required=False)
    unhealthy_threshold = serializers.IntegerField(min_value=1, max_value=100, required=False)
    pool_size = serializers.IntegerField(
        min_value=0,
        max_value=0,
        required=False,
        error_messages={"max_value": "Kimo keeps no warm pools yet."},
    )
    pool_for = ChoiceField(["environments", "instances", "sessions"], required=False)
    ttl = DurationField(required=False)
    max_ttl = DurationField(required=False)
    max_instances = serializers.IntegerField(min_value=1, max_value=10**6, required=False, allow_null=True)


class TemplateInput(DefinitionSerializer):
    name = LabelField(max_length=40)
    registry_auth = RegistryAuthSerializer(required=False, help_text="Stored encrypted, and never shown.")

    def validate_tier(self, tier: int) -> int:
        get_tier(tier)
        return tier

    def validate_ports(self, ports: list[dict[str, Any]]) -> list[dict[str, Any]]:
        for index, port in enumerate(ports):
            port.setdefault("name", f"port-{port['port']}" if index else "web")
        for field in ("name", "port"):
            if len({port[field] for port in ports}) < len(ports):
                raise ValidationError(f"Two of them have the same {field}.")
        return ports

    def validate(self, data: dict[str, Any]) -> dict[str, Any]:
        if readiness := data.get("readiness"):
            names = {
                str(port[key]): port["name"] for port in data.get("ports", []) for key in ("port", "name")
            }
            if not names:
                raise ValidationError({"readiness": "It needs a port to check: add one to `ports`."})
            if (wanted := readiness.get("port")) and wanted not in names:
                raise ValidationError({"readiness": f"There is no port {wanted[:50]!r} in `ports`."})
            readiness["port"] = names.get(wanted)
        if "registry_auth" in data and not data.get("image"):
            raise ValidationError({"registry_auth": "It needs an `image` to log in for."})
        max_ttl = data.get("max_ttl", DEFAULTS.max_ttl)
        if data.setdefault("ttl", min(DEFAULTS.ttl, max_ttl)) > max_ttl:
            raise ValidationError({"ttl": "It is longer than max_ttl."})
        return data


class TemplateSerializer(DefinitionSerializer):
    id = serializers.CharField()
    organization = serializers.CharField(source="organization_id")
    name = serializers.CharField()
    state = serializers.ChoiceField(Template.State.choices)
    reason = serializers.CharField()
    digest = serializers.CharField()
    notice = serializers.SerializerMethodField(help_text="Where this runtime departs from the definition.")
    created_at = serializers.DateTimeField()

    def get_fields(self) -> dict[str, serializers.Field]:
        all_fields = super().get_fields()
        for name in Definition.__struct_fields__:
            all_fields[name] = all_fields.pop(name)
            all_fields[name].source = f"definition.{name}"
        return all_fields

    def get_notice(self, template: Template) -> str | None:
        return runtime_notice()


class TemplateQuery(serializers.Serializer):
    state = ChoiceField(Template.State.values, required=False)
    name = LabelField(required=False)
