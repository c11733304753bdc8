"""The plugin's requests and responses. chall-manager defines their field names."""

from collections.abc import Iterable
from typing import Any

from django.utils.html import escape
from rest_framework import serializers

from environments.compat.ctfd.models import MAX_ID_LENGTH, Challenge, Launch
from kimo.core.api.fields import ChoiceField, DurationField, Filters, Input, MomentField
from kimo.core.crypto import SecretUnreadable

# The value that each setting has once an update has cleared it.
CLEARED = {"scenario": None, "timeout": None, "until": None, "additional": None, "min": 0, "max": 0}

format_time = serializers.DateTimeField().to_representation


class IdField(serializers.RegexField):
    """One of CTFd's ids. It must be usable as a segment of a URL's path."""

    def __init__(self, **kwargs: Any) -> None:
        messages = {"invalid": "Use letters, digits, hyphens and underscores."}
        super().__init__(r"\A[\w-]+\Z", max_length=MAX_ID_LENGTH, error_messages=messages, **kwargs)


class SettingsInput(Input):
    scenario = serializers.CharField(max_length=200)
    timeout = DurationField(min_value=0, default=None, allow_null=True)
    until = MomentField(default=None, allow_null=True)
    additional = serializers.JSONField(required=False, allow_null=True)
    min = serializers.IntegerField(min_value=0, max_value=10**6, default=0)
    max = serializers.IntegerField(min_value=0, max_value=10**6, default=0)

    def validate_timeout(self, seconds: float | None) -> float | None:
        if seconds and seconds < 1:
            raise serializers.ValidationError("It must be at least one second.")
        return seconds or None  # To the plugin, 0 means none.

    def validate(self, settings: dict[str, Any]) -> dict[str, Any]:
        if settings.pop("additional", None):
            problem = "Additional settings are not supported. Put them in the template's env instead."
            raise serializers.ValidationError({"additional": problem})
        return settings


class ChallengeInput(SettingsInput):
    id = IdField(source="number")


class ChallengeUpdate(SettingsInput):
    updateStrategy = ChoiceField(["update_in_place", "blue_green", "recreate"], source="strategy")

    def to_internal_value(self, data: Any) -> Any:
        """Validate the settings that `updateMask` names, or all given. A null or missing one is cleared."""
        given = dict(data)
        mask = given.pop("updateMask", None)
        masked = CLEARED.keys() & given.keys() if mask is None else set(str(mask).replace(",", " ").split())
        if not masked <= CLEARED.keys():
            raise serializers.ValidationError({"updateMask": [f"Choose from: {', '.join(CLEARED)}."]})
        changes = {name: CLEARED[name] if given.get(name) is None else given[name] for name in masked}
        others = {name: value for name, value in given.items() if name not in CLEARED and value is not None}
        return super().to_internal_value(changes | others)


class LaunchInput(Input):
    challengeId = IdField(source="number")
    sourceId = IdField(source="source")


class LaunchQuery(Filters):
    sourceId = IdField(source="source")


def dump_launch(launch: Launch) -> dict[str, Any]:
    instance = launch.instance
    return {
        "challengeId": launch.challenge.number,
        "sourceId": launch.source,
        "since": format_time(launch.started_at),
        "lastRenew": format_time(launch.last_renewal),
        **({"until": format_time(instance.expires_at)} if instance.expires_at else {}),
        "connectionInfo": _format_endpoints(instance.endpoints),
        "flags": _read_flags(launch),
        "additional": {},
    }


def dump_challenge(challenge: Challenge, launches: Iterable[Launch]) -> dict[str, Any]:
    return {
        "id": challenge.number,
        "scenario": challenge.scenario,
        "timeout": f"{challenge.timeout:.15g}s" if challenge.timeout else None,
        "until": format_time(challenge.until) if challenge.until else None,
        "additional": {},
        "min": challenge.min,
        "max": challenge.max,
        "instances": [dump_launch(launch) for launch in launches],
    }


def _format_endpoints(endpoints: dict[str, str]) -> str:
    """Return the endpoints as one escaped line with no markup, which the plugin shows as HTML or as text."""
    named = [f"{name}: {address}" for name, address in endpoints.items()]
    return escape(" | ".join(named if len(named) > 1 else endpoints.values()))


def _read_flags(launch: Launch) -> list[str]:
    try:
        return [launch.instance.flag]
    except SecretUnreadable:  # One flag that cannot be decrypted must not fail a whole list.
        return []
