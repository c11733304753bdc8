"""What the API says alike of every kind of workload."""

from rest_framework import serializers


class StartField(serializers.ChoiceField):
    def __init__(self) -> None:
        super().__init__(["warm", "cold"], help_text="Whether its first pod came from a pool.")


class LogsQuery(serializers.Serializer):
    lines = serializers.IntegerField(min_value=1, max_value=10000, default=200)


class LogsSerializer(serializers.Serializer):
    logs = serializers.CharField()
