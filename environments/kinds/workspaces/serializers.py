from functools import cached_property
from typing import Any
from urllib.parse import unquote

from drf_spectacular.utils import extend_schema_field
from rest_framework import serializers

from environments.catalog.fields import VariablesField
from environments.kinds.workspaces import timers
from environments.kinds.workspaces.models import Environment, Update
from environments.workloads.serializers import WorkloadSerializer
from kimo.core.api.fields import (
    ChoiceField,
    DurationField,
    Filters,
    Input,
    LabelField,
    NameField,
    NamesField,
    OrNullField,
)

# A host this long, with a port's name and the separator, still fits in one DNS label.
MAX_HOST = 46
BY_OWNER = "ownership__owner__username__iexact"


class EnvironmentUpdate(Input):
    name = NameField(required=False)
    template = serializers.CharField(max_length=200, help_text="A name, or name@<digest>.")
    public = serializers.BooleanField(required=False)
    owner = serializers.CharField(
        max_length=150,
        required=False,
        allow_null=True,
        help_text='Makes it personal: "me", an email or a member\'s id.',
    )
    shared_with = NamesField(required=False, help_text="The other members who may use a personal one.")
    host = LabelField(max_length=MAX_HOST, required=False)
    env = VariablesField(required=False)
    secret_env = VariablesField(required=False, help_text="Stored encrypted, and never shown.")
    agent_ttl_s = DurationField(required=False)
    app_ttl_s = DurationField(required=False)
    snapshot_every_s = DurationField(
        min_value=60,
        required=False,
        allow_null=True,
        help_text="How often to take a snapshot. Never by default.",
    )
    snapshot_keep = serializers.IntegerField(
        min_value=1, max_value=1000, required=False, help_text="How many scheduled snapshots are kept."
    )


class EnvironmentInput(EnvironmentUpdate):
    project = NameField(required=False)
    template = serializers.CharField(max_length=200, required=False, help_text="A name, or name@<digest>.")
    snapshot_id = NameField(required=False, help_text="Supplies its first files and default template.")


class KeepAliveSerializer(serializers.Serializer):
    agent_s = serializers.FloatField(allow_null=True)
    app_s = serializers.FloatField(allow_null=True)


class UpdateSerializer(serializers.ModelSerializer):
    template = serializers.CharField(source="template.name", allow_null=True)
    template_digest = serializers.CharField(source="template.digest", allow_null=True)
    snapshot_id = OrNullField(help_text="Where its files come from, if not from the template.")
    undo_snapshot_id = OrNullField(help_text="The workspace as it was before, if that was saved.")
    conflicts = serializers.SerializerMethodField(help_text="The first 100 paths where its own file stayed.")

    class Meta:
        model = Update
        fields = (
            *("id", "cause", "state", "reason", "source", "template", "template_digest", "snapshot_id"),
            *("replace", "conflicts", "conflict_count", "undo_snapshot_id", "last_logs"),
            *("created_at", "changed_at"),
        )

    def get_conflicts(self, update: Update) -> list[str]:
        return list(map(unquote, update.conflicts))


class EnvironmentSerializer(WorkloadSerializer):
    status = serializers.ChoiceField(Environment.State.choices, source="state")
    template = serializers.CharField(source="template.name", help_text="What it runs from its next start.")
    running_template = serializers.CharField(source="started_template.name", help_text="What it runs now.")
    running_template_digest = serializers.CharField(source="started_template.digest")
    snapshot_id = OrNullField()
    owner = serializers.CharField(source="ownership", allow_null=True)
    shared_with = serializers.SerializerMethodField()
    problem = OrNullField(help_text="Why the app last crashed or failed to start, until it is ready again.")
    url = serializers.CharField(read_only=True, allow_null=True, help_text="Null if it has no HTTP port.")
    urls = serializers.DictField(child=serializers.CharField(), read_only=True)
    keep_alive = serializers.SerializerMethodField()
    workspace_limit_bytes = serializers.IntegerField(source="disk_limit_bytes", allow_null=True)
    last_update = UpdateSerializer(allow_null=True)
    publication = UpdateSerializer(allow_null=True)

    class Meta:
        model = Environment
        fields = (
            *("id", "organization", "project", "name", "status", "reason", "problem"),
            *("start", "last_logs", "generation", "cost"),
            *("template", "template_digest", "running_template", "running_template_digest", "snapshot_id"),
            *("owner", "shared_with", "workspace_bytes", "workspace_limit_bytes"),
            *("public", "host", "url", "urls", "env", "agent_ttl_s", "app_ttl_s", "keep_alive"),
            *("snapshot_every_s", "snapshot_keep", "last_update", "publication", "created_at", "changed_at"),
        )

    def get_shared_with(self, environment: Environment) -> list[str]:
        return environment.ownership.shared_names if environment.ownership else []

    @extend_schema_field(KeepAliveSerializer)
    def get_keep_alive(self, environment: Environment) -> dict[str, Any]:
        if not environment.needs_pod:
            return {"agent_s": 0.0, "app_s": 0.0}
        return self._time_left[environment.pk]

    @cached_property
    def _time_left(self) -> dict[str, Any]:
        """Return the timers of all environments being serialized, read in one round trip to Redis."""
        page: Any = self.parent.instance if self.parent else [self.instance]
        return timers.time_left([each.pk for each in page if each.needs_pod])


class EnvironmentQuery(Filters):
    status = ChoiceField(Environment.State.values, source="state", help_text="All but deleted, unless given.")
    project = NameField()
    name = NameField(source="name__iexact")
    host = LabelField()
    owner = NameField(source=BY_OWNER, help_text='An email, or "me".')

    def to_internal_value(self, data: Any) -> Any:
        if "state" in data:  # Accept `state` too, which is the other lists' name for this filter.
            data = {"status": data.pop("state"), **data}
        return super().to_internal_value(data)


class ReplaceInput(Input):
    replace = serializers.BooleanField(
        required=False, help_text="Also remove or overwrite files that the environment has made or changed."
    )


class DeployInput(ReplaceInput):
    template = serializers.CharField(max_length=200, help_text="A name, or name@<digest>.")
    env = VariablesField(required=False, help_text="Added to its present variables.")
    secret_env = VariablesField(required=False, help_text="Added to its present secrets.")


class RestoreInput(Input):
    snapshot_id = NameField()


class SharingInput(Input):
    shared_with = NamesField()


class OwnerInput(Input):
    owner = serializers.CharField(max_length=150, allow_null=True, default=None)


class PublishInput(ReplaceInput):
    to = NameField(help_text="The name of another environment in the same project.")


class KeepAliveInput(Input):
    kind = ChoiceField(list(timers.PREFIXES), default="agent")


class PortQuery(serializers.Serializer):
    port = LabelField(required=False)


class UpstreamSerializer(serializers.Serializer):
    status = serializers.CharField()
    upstream = serializers.URLField(help_text="Also in the header Kimo-Upstream.")
