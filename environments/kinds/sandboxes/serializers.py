import json
import re
from typing import Any

from rest_framework import serializers

from environments.catalog.fields import EgressField, VariablesField
from environments.kinds.sandboxes.egress.serializers import HELP as EGRESS_HELP
from environments.kinds.sandboxes.models import MAX_LIFETIME_S, Reason, Session
from environments.workloads.serializers import WorkloadSerializer
from kimo.core.api.fields import (
    ChoiceField,
    DurationField,
    Filters,
    Input,
    LabelField,
    NameField,
    OrNullField,
)
from kimo.core.db.ids import ID

MAX_METADATA_BYTES = 16 * 2**10
MAX_RUN_SLOTS = 32


class SessionInput(Input):
    project = NameField(required=False)
    name = NameField(
        required=False, allow_null=True, help_text="Refers to its newest session, and wakes one if none runs."
    )
    template = serializers.CharField(max_length=200, required=False, help_text="A name, or name@<digest>.")
    snapshot_id = NameField(
        required=False, allow_null=True, help_text="Gives the first files, and the default template and tier."
    )
    tier = serializers.IntegerField(required=False, help_text="The template's, unless given.")
    volume_id = NameField(required=False, allow_null=True, help_text="A volume's id or name.")
    volume_mounts = serializers.DictField(
        child=NameField(), required=False, help_text="A volume's id or name, by the path to mount it at."
    )
    env = VariablesField(required=False)
    secret_env = VariablesField(required=False, help_text="Never shown. Kept encrypted as long as its files.")
    idle_timeout_s = DurationField(max_value=MAX_LIFETIME_S, required=False)
    max_lifetime_s = DurationField(max_value=MAX_LIFETIME_S, required=False)
    preemptible = serializers.BooleanField(required=False)
    public = serializers.BooleanField(required=False, help_text="Let anyone reach its ports.")
    offline = serializers.BooleanField(required=False, help_text="Go without the template's egress.")
    egress = EgressField(required=False, allow_null=True, help_text=EGRESS_HELP)
    final_snapshot = serializers.BooleanField(
        required=False,
        allow_null=True,
        help_text="True keeps a snapshot of its end for good, and false none. The default is three days.",
    )
    run_slots = serializers.IntegerField(min_value=1, max_value=MAX_RUN_SLOTS, required=False)
    restart_of = NameField(required=False, help_text="An ended session to copy files and settings from.")
    metadata = serializers.DictField(required=False)

    def validate_name(self, name: str | None) -> str:
        if name and (re.search(r"[/:]", name) or not name.strip(".") or ID.fullmatch(name.lower())):
            raise serializers.ValidationError("It is used in URLs, so it cannot have / or :, or be an id.")
        return name or ""

    def validate_metadata(self, metadata: dict[str, Any]) -> dict[str, Any]:
        try:
            size = len(json.dumps(metadata, ensure_ascii=False, allow_nan=False).encode())
        except ValueError:
            raise serializers.ValidationError("A number in it is too large.") from None
        if size > MAX_METADATA_BYTES:
            raise serializers.ValidationError(f"Can be {MAX_METADATA_BYTES // 2**10} KiB at most.")
        return metadata


class EndingInput(Input):
    final_snapshot = serializers.BooleanField(required=False, help_text="Overrides the choice at creation.")


class EndingQuery(Filters):
    final_snapshot = serializers.BooleanField(help_text="Overrides the choice at creation.")


class SessionSerializer(WorkloadSerializer):
    name = OrNullField()
    state_reason = OrNullField(help_text=f"Why it ends: one of {', '.join(Reason.values)}.")
    state_detail = serializers.CharField()
    egress = EgressField(allow_null=True, help_text=EGRESS_HELP)
    urls = serializers.DictField(child=serializers.CharField())
    volume_id = OrNullField()
    volume_mounts = serializers.DictField(child=serializers.CharField())
    restart_of = OrNullField()
    snapshot_id = OrNullField()
    final_snapshot = serializers.BooleanField(source="wants_final_snapshot", allow_null=True)
    final_snapshot_id = OrNullField()

    class Meta:
        model = Session
        fields = (
            *("id", "name", "organization", "project", "template", "template_digest", "tier", "volume_id"),
            *("state", "state_reason", "state_detail", "start", "urls", "env", "metadata", "restart_of"),
            *("idle_timeout_s", "max_lifetime_s", "preemptible", "run_slots", "last_logs", "cost"),
            *("snapshot_id", "final_snapshot", "final_snapshot_id", "workspace_kept_until"),
            *("public", "offline", "egress", "workspace_bytes", "volume_mounts"),
            *("created_at", "started_at", "idle_at", "expires_at", "evict_at", "ended_at", "changed_at"),
        )


class SessionQuery(Filters):
    state = ChoiceField(Session.State.values)
    state_reason = ChoiceField(Reason.values)
    live = serializers.BooleanField(help_text="True for live sessions, false for ended ones.")
    project = NameField()
    name = NameField(source="name__iexact")
    template = LabelField(source="template__name")
    volume_id = NameField()
    snapshot_id = NameField()
