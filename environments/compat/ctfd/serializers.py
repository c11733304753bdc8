from typing import Any

from django.utils.html import escape
from rest_framework import serializers

from environments.compat.ctfd.models import MAX_ID, Challenge, Launch
from kimo.core.api.fields import ChoiceField, DurationField, Filters, Input, MomentField
from kimo.core.crypto import Unreadable

CLEARED = {"scenario": None, "timeout": None, "until": None, "additional": None, "min": 0, "max": 0}


class IdField(serializers.RegexField):
    """One of CTFd's numbers. It must be fit for a path."""

    def __init__(self, **kwargs: Any) -> None:
        problem = {"invalid": "Use letters, digits, hyphens and underscores."}
        super().__init__(r"\A[\w-]+\Z", max_length=MAX_ID, error_messages=problem, **kwargs)


class SettingsInput(Input):
    scenario = serializers.CharField(max_length=200)
    timeout = DurationField(least=0, default=None, allow_null=True)
    until = MomentField(default=None, allow_null=True)
    additional = serializers.JSONField(required=False, allow_null=True)
    min = serializers.IntegerField(min_value=0, max_value=10**6, default=0)
    max = serializers.IntegerField(min_value=0, max_value=10**6, default=0)

    def validate_timeout(self, seconds: float | None) -> float | None:
        if seconds and seconds < 1:
            raise serializers.ValidationError("One second is the least.")
        return seconds or None  # To the plugin, 0 means none.

    def validate(self, settings: dict[str, Any]) -> dict[str, Any]:
        if settings.pop("additional", None):
            problem = (
                "Kimo hands a template no settings. Leave this empty, and put them in the template's env."
            )
            raise serializers.ValidationError({"additional": problem})
        return settings


class ChallengeInput(SettingsInput):
    id = IdField(source="number")


class ChallengeUpdate(SettingsInput):
    updateStrategy = ChoiceField(["update_in_place", "blue_green", "recreate"], source="strategy")

    def to_internal_value(self, data: Any) -> Any:
        """Only what the mask names changes, and it is cleared if it is null or missing."""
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
    sourceId = IdField(source="source", required=False)


def show_launch(launch: Launch) -> dict[str, Any]:
    instance, moment = launch.instance, serializers.DateTimeField().to_representation
    return {
        "challengeId": launch.challenge.number,
        "sourceId": launch.source,
        "since": moment(launch.since),
        "lastRenew": moment(launch.last_renewal),
        **({"until": moment(instance.expires_at)} if instance.expires_at else {}),
        "connectionInfo": _connection_info(instance.endpoints),
        "flags": _flags(launch),
        "additional": {},
    }


def show_challenge(challenge: Challenge, launches: list[Launch]) -> dict[str, Any]:
    return {
        "id": challenge.number,
        "scenario": challenge.scenario,
        "timeout": challenge.timeout and f"{challenge.timeout:.15g}s",
        "until": challenge.until and serializers.DateTimeField().to_representation(challenge.until),
        "additional": {},
        "min": challenge.min,
        "max": challenge.max,
        "instances": [show_launch(launch) for launch in launches],
    }


def _connection_info(endpoints: dict[str, str]) -> str:
    """One of the plugin's pages inserts it as HTML and another as text, so it has no markup."""
    named = [f"{name}: {address}" for name, address in endpoints.items()]
    return escape(" | ".join(named if len(named) > 1 else endpoints.values()))


def _flags(launch: Launch) -> list[str]:
    try:
        return [launch.instance.flag]
    except Unreadable:  # One such row must not take the whole list with it.
        return []
