from typing import Any

from rest_framework import serializers

from environments.kinds.challenges.models import MAX_TEAM, Instance
from environments.workloads.serializers import WorkloadSerializer
from kimo.core.api.fields import (
    ChoiceField,
    DurationField,
    Filters,
    Input,
    LabelField,
    MomentField,
    NameField,
)
from kimo.core.crypto import SecretUnreadable


class TeamField(serializers.CharField):
    """A team's name, kept exactly as the players typed it. It cannot be only whitespace."""

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(max_length=MAX_TEAM, trim_whitespace=False, **kwargs)

    def to_internal_value(self, data: Any) -> str:
        team = super().to_internal_value(data)
        return team if team.strip() else self.fail("blank")


class SeatInput(Input):
    project = NameField(required=False)
    template = serializers.CharField(max_length=200, help_text="A name, or name@<digest>.")
    team = TeamField()


class InstanceInput(SeatInput):
    ttl_override = DurationField(required=False, allow_null=True, help_text="In place of the template's ttl.")
    ends_by = MomentField(required=False, allow_null=True, help_text="It ends then, whatever its ttl.")


class ExtendInput(Input):
    ttl = DurationField(help_text="The total from `started_at`, and not the time to add.")


class FlagInput(SeatInput):
    flag = serializers.CharField(max_length=4096, allow_blank=True)


class VerdictSerializer(serializers.Serializer):
    correct = serializers.BooleanField()
    shared_from = serializers.CharField(allow_null=True, help_text="The other team whose flag this is.")


class InstanceSerializer(WorkloadSerializer):
    name = serializers.CharField(source="seat.name")
    team = serializers.CharField(source="seat.team")
    phase = serializers.ChoiceField(Instance.State.choices, source="state")
    endpoint = serializers.CharField(allow_null=True, help_text="Of the first port: a URL, or host:port.")
    endpoints = serializers.DictField(child=serializers.CharField())
    flag = serializers.SerializerMethodField()
    ttl = serializers.FloatField()

    class Meta:
        model = Instance
        fields = (
            *("id", "organization", "project", "name", "team", "template", "template_digest"),
            *("phase", "reason", "start", "generation", "restarting", "endpoint", "endpoints", "flag"),
            *("ttl", "ttl_override", "ends_by", "cost"),
            *("started_at", "expires_at", "created_at", "changed_at"),
        )

    def get_flag(self, instance: Instance) -> str | None:
        try:
            return instance.flag
        except SecretUnreadable:  # One flag that cannot be decrypted must not fail a whole list.
            return None


class InstanceQuery(Filters):
    phase = ChoiceField(Instance.State.values, source="state")
    state = ChoiceField(Instance.State.values, help_text="The same as `phase`.")
    live = serializers.BooleanField(help_text="Only those that have not ended, or that have.")
    project = NameField()
    name = serializers.CharField(source="seat__name__iexact")
    template = LabelField(source="seat__template_name", help_text="A name, for all of its versions.")
    team = TeamField(source="seat__team")
