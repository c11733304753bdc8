import fnmatch
import re
from contextlib import suppress
from difflib import get_close_matches
from typing import Any
from urllib.parse import urlsplit

from django.apps import apps
from rest_framework import serializers
from rest_framework.serializers import ValidationError

from kimo.core.api.fields import ChoiceField, DurationField, Filters, Input, MomentField, NameField
from kimo.core.db.state_machine import StateMachine
from projects.models import Organization
from projects.webhooks import guard
from projects.webhooks.models import DEFAULT_SECRET_OVERLAP_S, PING, Attempt, Delivery, Event, Webhook


class EventSerializer(serializers.ModelSerializer):
    timestamp = serializers.DateTimeField(source="created_at")

    class Meta:
        model = Event
        fields: tuple[str, ...] = ("id", "type", "timestamp", "sequence", "data")


class UrlField(serializers.CharField):
    default_error_messages = {
        "invalid": "Must be a URL that begins with https:// or http://, with no spaces."
    }

    def to_internal_value(self, data: Any) -> str:
        """Return the URL if it is HTTP(S), has no credentials, and names no IP address that is blocked."""
        url = super().to_internal_value(data)
        try:
            parts = urlsplit(url)
            host = (parts.hostname or "").encode("idna").decode()
            is_valid = parts.scheme in ("http", "https") and host and parts.port != 0
        except ValueError:
            is_valid = False
        if not is_valid or not url.isprintable() or " " in url or "\\" in parts.netloc:
            self.fail("invalid")
        if parts.username is not None:
            raise ValidationError("The URL cannot have a user or a password. Check the signature instead.")
        try:
            with suppress(ValueError):  # A host name is checked at each connection instead.
                guard.check_address(host)
        except guard.BlockedAddress as error:
            raise ValidationError(f"{error}.") from None
        return url


def list_event_types() -> list[str]:
    types = [PING, *(f"organization.{name}" for name in Organization.extra_events)]
    for model in apps.get_models():
        if issubclass(model, StateMachine) and model is not Delivery:
            types += model.event_types()
    return types


class PatternField(serializers.CharField):
    def __init__(self, **kwargs: Any) -> None:
        super().__init__(max_length=64, **kwargs)

    def to_internal_value(self, data: Any) -> str:
        """Return the event pattern in lower case. One that matches nothing fails if it looks like a typo."""
        pattern = super().to_internal_value(data).lower()
        if not re.fullmatch(r"\*|[a-z_*]+\.[a-z_*]+", pattern):
            raise ValidationError("Must be a type or a pattern, such as instance.expired, instance.* or *.")
        known = list_event_types()
        if fnmatch.filter(known, pattern):
            return pattern
        by_kind = {f"{each.partition('.')[0]}.*" for each in known}
        by_state = {f"*.{each.partition('.')[2]}" for each in known}
        if close := get_close_matches(pattern, [*known, *by_kind, *by_state], n=1, cutoff=0.8):
            raise ValidationError(f"No event is of the type {pattern}. Did you mean {close[0]}?")
        return pattern


class PatternsField(serializers.ListField):
    child = PatternField()

    def to_internal_value(self, data: Any) -> list[str]:
        """Return the distinct patterns of a list, or of a string that is separated by commas or spaces."""
        words = data.replace(",", " ").split() if isinstance(data, str) else data
        return list(dict.fromkeys(super().to_internal_value(words)))


class WebhookInput(Input):
    url = UrlField(max_length=2000)
    events = PatternsField(min_length=1, max_length=100, default=["*"])
    project = NameField(required=False, allow_null=True, help_text="Only this project's events.")
    description = serializers.CharField(max_length=500, required=False, allow_blank=True)


class WebhookUpdate(WebhookInput):
    enabled = serializers.BooleanField(required=False)


class WebhookSerializer(serializers.ModelSerializer):
    enabled = serializers.BooleanField()
    user = serializers.CharField(allow_null=True, help_text="Who chose its URL. It stops when they leave.")
    events = serializers.ListField(child=serializers.CharField())

    class Meta:
        model = Webhook
        fields: tuple[str, ...] = (
            *("id", "organization", "project", "user", "url", "events", "description"),
            *("enabled", "state", "reason", "old_secret_until", "created_at", "changed_at"),
        )


class WebhookSecretSerializer(WebhookSerializer):
    secret = serializers.CharField(help_text="Shown only in this response.")

    class Meta(WebhookSerializer.Meta):
        fields = (*WebhookSerializer.Meta.fields, "secret")


class WebhookQuery(Filters):
    state = ChoiceField(Webhook.State.values, help_text="All but deleted, unless given.")
    enabled = serializers.BooleanField(source="state")
    project = NameField()

    def validate_enabled(self, enabled: bool) -> str:
        return Webhook.State.ENABLED if enabled else Webhook.State.DISABLED


class RotateInput(Input):
    overlap_s = DurationField(
        min_value=0,
        max_value=7 * 86400,
        default=DEFAULT_SECRET_OVERLAP_S,
        help_text="How long the old secret signs.",
    )


class ReplayMissedInput(Input):
    since = MomentField(required=False, help_text="By default, what failed or came while it was disabled.")


class ReplayedSerializer(serializers.Serializer):
    replayed = serializers.IntegerField()
    more = serializers.BooleanField(help_text="Call again for the rest.")


class AttemptSerializer(serializers.ModelSerializer):
    class Meta:
        model = Attempt
        fields = (
            *("at", "url", "request_headers", "status", "response_headers", "response_body"),
            *("error", "duration_ms"),
        )


class DeliverySerializer(serializers.ModelSerializer):
    type = serializers.CharField(source="event.type")
    attempts = AttemptSerializer(many=True)
    next_attempt_at = serializers.DateTimeField(source="due_at", allow_null=True)

    class Meta:
        model = Delivery
        fields = (
            *("id", "webhook", "event", "type", "state", "reason"),
            *("attempts", "next_attempt_at", "created_at", "changed_at"),
        )


class DeliveryQuery(Filters):
    state = ChoiceField(Delivery.State.values)
    event = serializers.CharField(help_text="An event's id.")


class EventQuery(Filters):
    subject = serializers.CharField(help_text="An object's id.")
    since = MomentField(source="created_at__gte")
    type = PatternField(source="type__regex")
    project = NameField()
    audit = serializers.BooleanField(source="is_audit", help_text="Only the records of who did what.")

    def validate_type(self, pattern: str) -> str:
        """Return the pattern as a regular expression, in which an asterisk matches any text."""
        return "^" + pattern.replace(".", r"\.").replace("*", ".*") + "$"


class ReplayInput(Input):
    webhook = serializers.CharField(required=False, help_text="By default, every subscribed webhook.")


class ReplaySerializer(EventSerializer):
    deliveries = DeliverySerializer(many=True, source="new_deliveries")

    class Meta(EventSerializer.Meta):
        fields = (*EventSerializer.Meta.fields, "deliveries")
