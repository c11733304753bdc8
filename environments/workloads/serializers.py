"""The serializers that all kinds of workload share."""

from rest_framework import serializers

from billing.costs import CostField
from kimo.core.api.fields import Filters, Input, LabelField, NameField


class WorkloadSerializer(serializers.ModelSerializer):
    cost = CostField()
    template = serializers.CharField(source="template.name")
    template_digest = serializers.CharField(source="template.digest")
    start = serializers.ChoiceField(["warm", "cold"], help_text="Whether its first pod came from a pool.")


class ProjectQuery(serializers.Serializer):
    project = NameField(required=False, help_text="The project in which a name is looked up.")


class PortInput(Input):
    port = LabelField(
        required=False,
        help_text="The name of an HTTP port, or in a session any number. Defaults to the first.",
    )


class LoginSerializer(serializers.Serializer):
    url = serializers.URLField()
    expires_at = serializers.DateTimeField()


class LogsQuery(Filters):
    lines = serializers.IntegerField(min_value=1, max_value=10000, default=200)
    service = LabelField(help_text="Defaults to the main command.")
    follow = serializers.BooleanField(default=False, help_text="Stream raw text until the workload ends.")
    cursors = serializers.BooleanField(default=False, help_text="Put a cursor before each followed line.")
    after = serializers.IntegerField(
        min_value=0, max_value=2**63 - 1, help_text="Follow from this cursor on."
    )


class LogsSerializer(serializers.Serializer):
    logs = serializers.CharField()


class ResourceLimitsSerializer(serializers.Serializer):
    cpu = serializers.FloatField(help_text="In cores.")
    memory_bytes = serializers.IntegerField()
    disk_bytes = serializers.IntegerField()


class ResourceSampleSerializer(serializers.Serializer):
    at = serializers.DateTimeField()
    cpu = serializers.FloatField(allow_null=True, help_text="In cores, averaged over the last few seconds.")
    memory_bytes = serializers.IntegerField(allow_null=True)
    disk_bytes = serializers.IntegerField(allow_null=True)


class ResourceHistorySerializer(serializers.Serializer):
    limits = ResourceLimitsSerializer()
    latest = ResourceSampleSerializer(allow_null=True, help_text="The last sample, unless it is 30 s old.")
    samples = ResourceSampleSerializer(many=True, help_text="Those of the last hour, oldest first.")
