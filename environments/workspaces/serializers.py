from functools import cached_property
from typing import Any

from drf_spectacular.utils import extend_schema_field
from rest_framework import serializers

from billing.costs import CostField
from environments.catalog.fields import VariablesField
from environments.control.serializers import StartField
from environments.workspaces import timers
from environments.workspaces.models import Environment, Publication
from kimo.core.api.fields import ChoiceField, DurationField, Filters, Input, LabelField, NameField

# With a port's name and the separator, it still fits in one label of a host name.
MAX_HOST = 46


class EnvironmentUpdate(Input):
    name = NameField(required=False)
    template = serializers.CharField(max_length=200, help_text="A name, or name@<digest>.")
    public = serializers.BooleanField(required=False)
    host = LabelField(max_length=MAX_HOST, required=False)
    env = VariablesField(required=False)
    secret_env = VariablesField(required=False, help_text="Stored encrypted, and never shown.")
    agent_ttl_s = DurationField(required=False)
    app_ttl_s = DurationField(required=False)


class EnvironmentInput(EnvironmentUpdate):
    project = NameField(required=False)


class KeepAliveSerializer(serializers.Serializer):
    agent_s = serializers.FloatField(allow_null=True)
    app_s = serializers.FloatField(allow_null=True)


class PublicationSerializer(serializers.ModelSerializer):
    class Meta:
        model = Publication
        fields = ("source", "state", "reason", "created_at", "changed_at")


class EnvironmentSerializer(serializers.ModelSerializer):
    cost = CostField()
    status = serializers.ChoiceField(Environment.State.choices, source="state")
    template = serializers.CharField(source="template.name")
    template_digest = serializers.CharField(source="template.digest")
    start = StartField()
    url = serializers.CharField(read_only=True)
    urls = serializers.DictField(child=serializers.CharField(), read_only=True)
    keep_alive = serializers.SerializerMethodField()
    publication = PublicationSerializer(allow_null=True)

    class Meta:
        model = Environment
        fields = (
            *("id", "organization", "project", "name", "status", "reason"),
            *("start", "last_logs", "generation", "cost"),
            *("template", "template_digest", "public", "host", "url", "urls", "env"),
            *("agent_ttl_s", "app_ttl_s", "keep_alive", "publication", "created_at", "changed_at"),
        )

    @extend_schema_field(KeepAliveSerializer)
    def get_keep_alive(self, environment: Environment) -> dict[str, Any]:
        if not environment.needs_pod:
            return {"agent_s": 0.0, "app_s": 0.0}
        return self._time_left[environment.pk]

    @cached_property
    def _time_left(self) -> dict[str, Any]:
        """One round trip for a whole page."""
        page: Any = self.parent.instance if self.parent else [self.instance]
        return timers.time_left([each.pk for each in page if each.needs_pod])


class EnvironmentQuery(Filters):
    status = ChoiceField(Environment.State.values, required=False, help_text="All but deleted, unless given.")
    project = NameField(required=False)
    name = NameField(required=False)
    host = LabelField(required=False)

    def to_internal_value(self, data: Any) -> Any:
        if "state" in data:  # As other lists call it.
            data = {"status": data.pop("state"), **data}
        return super().to_internal_value(data)


class PublishInput(Input):
    to = NameField(help_text="The name of another environment in the same project.")


class KeepAliveInput(Input):
    kind = ChoiceField(list(timers.PREFIXES), default="agent")


class PortQuery(serializers.Serializer):
    port = LabelField(required=False)


class UpstreamSerializer(serializers.Serializer):
    status = serializers.CharField()
    upstream = serializers.URLField(help_text="Also in the header Kimo-Upstream.")
