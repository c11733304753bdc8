"""The serializers that all kinds of workload share."""

from rest_framework import serializers

from kimo.core.api.fields import Filters, Input, LabelField


class StartField(serializers.ChoiceField):
    def __init__(self) -> None:
        super().__init__(["warm", "cold"], help_text="Whether its first pod came from a pool.")


class PortInput(Input):
    port = LabelField(required=False, help_text="The name of an HTTP port. Defaults to the first.")


class LoginSerializer(serializers.Serializer):
    url = serializers.URLField()
    expires_at = serializers.DateTimeField()


class LogsQuery(Filters):
    lines = serializers.IntegerField(min_value=1, max_value=10000, default=200)
    service = LabelField(required=False, help_text="Defaults to the main command.")
    follow = serializers.BooleanField(default=False, help_text="Stream raw text until the workload ends.")
    cursors = serializers.BooleanField(default=False, help_text="Put a cursor before each followed line.")
    after = serializers.IntegerField(
        min_value=0, max_value=2**63 - 1, required=False, help_text="Follow from this cursor on."
    )


class LogsSerializer(serializers.Serializer):
    logs = serializers.CharField()
