from rest_framework import serializers

from billing.costs import CostField
from environments.snapshots.models import Snapshot
from kimo.core.api.fields import (
    ChoiceField,
    ExpiryInput,
    Filters,
    NameField,
    OrNullField,
)


class SnapshotInput(ExpiryInput):
    name = NameField(required=False, allow_blank=True, allow_null=True)

    def validate_name(self, name: str | None) -> str:
        return name or ""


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
