from datetime import datetime, timedelta
from typing import Any

from django.utils import timezone
from rest_framework import serializers

from billing.costs import CostField
from environments.snapshots.models import Snapshot
from kimo.core.api.fields import (
    ChoiceField,
    DurationField,
    Filters,
    Input,
    MomentField,
    NameField,
    OrNullField,
)


class SnapshotInput(Input):
    name = NameField(required=False, allow_blank=True, allow_null=True)
    ttl = DurationField(required=False, allow_null=True, help_text="Sets `expires_at` this long from now.")
    expires_at = MomentField(required=False, allow_null=True, help_text="When it is deleted. Default: never.")

    def validate_expires_at(self, moment: datetime | None) -> datetime | None:
        if moment and moment <= timezone.now():
            raise serializers.ValidationError("That time has passed.")
        return moment

    def validate(self, data: dict[str, Any]) -> dict[str, Any]:
        """Replace `ttl` with the `expires_at` that it means, and a null name with an empty one."""
        if "name" in data:
            data["name"] = data["name"] or ""
        if "ttl" in data and data["ttl"] is None:
            data.setdefault("expires_at", data.pop("ttl"))
        elif "ttl" in data:
            if data.get("expires_at"):
                raise serializers.ValidationError({"ttl": "Give this or `expires_at`, and not both."})
            data["expires_at"] = timezone.now() + timedelta(seconds=data.pop("ttl"))
        return data


class SnapshotSerializer(serializers.ModelSerializer):
    cost = CostField()
    name = OrNullField()
    session_id = OrNullField()
    environment_id = OrNullField()
    parent_id = OrNullField(help_text="Its source's previous snapshot, or the one its source started from.")
    free = serializers.BooleanField(source="is_free", help_text="Whether nothing is charged for it.")
    template = serializers.CharField(source="template.name")
    template_digest = serializers.CharField(source="template.digest")
    billed_bytes = serializers.IntegerField(help_text="The compressed blocks that are charged to it.")
    shared_bytes = serializers.IntegerField(help_text="Blocks that it uses and another snapshot pays for.")

    class Meta:
        model = Snapshot
        fields = (
            *("id", "organization", "project", "name", "session_id", "environment_id", "parent_id"),
            *("trigger", "kept_for", "free", "template"),
            *("template_digest", "tier", "state", "reason", "size_bytes", "billed_bytes", "shared_bytes"),
            *("entries", "frozen_ms", "cost", "created_at", "expires_at", "changed_at"),
        )


class SnapshotQuery(Filters):
    state = ChoiceField(Snapshot.State.values, help_text="All but deleted, unless given.")
    project = NameField()
    name = NameField(source="name__iexact")
    session_id = NameField(source="source_id")
    environment_id = NameField(source="source_id")
    trigger = ChoiceField(Snapshot.Trigger.values)
    parent_id = NameField()
