"""Serializers for what the SDK sends to E2B_API_URL."""

import math
import re
from typing import Any
from urllib.parse import parse_qsl, unquote

from django.conf import settings
from rest_framework import serializers

from environments.catalog.fields import VariablesField
from environments.catalog.lifecycle import BASE
from environments.catalog.models import Template
from environments.compat.e2b.errors import Unsupported
from environments.compat.e2b.network import UNSUPPORTED_NETWORK_OPTIONS, DestinationsField
from environments.compat.e2b.volumes import mounts_field
from environments.kinds.sandboxes.models import MAX_LIFETIME_S, MAX_PAUSE
from environments.kinds.sandboxes.pause_policy import OnTimeout
from environments.kinds.sandboxes.serializers import SessionInput
from kimo.core.api.fields import ChoiceField, DurationField, Filters, Input, MomentField, NameField
from kimo.core.api.parsing import check_text
from kimo.core.errors import Invalid

DEFAULT_TIMEOUT_S = 300
MAX_FORKS = 20
# For each unsupported option, by its name on the wire: what the SDK calls it, and what to do instead.
UNSUPPORTED_OPTIONS = {
    **UNSUPPORTED_NETWORK_OPTIONS,
}


class SdkInput(Input):
    """Ignores an unknown option whose value is empty or false, and raises Unsupported for any other."""

    def to_internal_value(self, data: Any) -> Any:
        if not isinstance(data, dict):
            return super().to_internal_value(data)
        for name in data.keys() - self.fields.keys():
            values = data[name].values() if isinstance(data[name], dict) else [data[name]]
            if any(values):
                raise Unsupported(*UNSUPPORTED_OPTIONS.get(name, (f"the option `{name[:100]}`",)))
        return super().to_internal_value({name: data[name] for name in data.keys() & self.fields.keys()})


class TimeoutField(DurationField):
    def __init__(self, **kwargs: Any) -> None:
        super().__init__(max_value=MAX_LIFETIME_S, **kwargs)


class RetentionField(DurationField):
    def __init__(self, **kwargs: Any) -> None:
        limits = {"min_value": MAX_PAUSE.total_seconds(), "max_value": 100 * 366 * 86400}
        super().__init__(allow_null=True, **limits, **kwargs)


class EnvsField(VariablesField):
    """Variables that may include $PORT, which E2B programs set. A template with ports still reserves it."""

    reserved = re.compile(r"WORKSPACE(_ALIAS)?|VOLUME")


class NetworkRulesInput(SdkInput):
    allowOut = DestinationsField(has_names=True)
    denyOut = DestinationsField(has_names=False)


class NetworkUpdateInput(NetworkRulesInput):
    allow_internet_access = serializers.BooleanField(default=None, allow_null=True)


class NetworkInput(NetworkRulesInput):
    allowPublicTraffic = serializers.BooleanField(default=True)
    exposeLocalhostPorts = serializers.BooleanField(default=True)
    maskRequestHost = serializers.RegexField(
        r"\A([A-Za-z0-9._:\[\]-]|\$\{PORT\})+\Z",
        max_length=255,
        required=False,
        error_messages={"invalid": "Must be a host, such as localhost:${PORT}."},
    )

    def validate_exposeLocalhostPorts(self, is_exposed: bool) -> bool:
        if not is_exposed:
            raise Unsupported("`expose_localhost_ports` = False", "Set `allow_public_traffic` to False.")
        return is_exposed


class AutoResumeInput(SdkInput):
    enabled = serializers.BooleanField(default=False)


class SandboxSizeInput(SdkInput):
    cpuCount = serializers.IntegerField(min_value=1, default=0)
    memoryMB = serializers.IntegerField(min_value=1, default=0)

    def validate(self, data: dict[str, Any]) -> dict[str, Any]:
        """Replace `cpuCount` and `memoryMB` with `size`: the tier that fits, or nothing if both are unset."""
        cpus, memory_mib = data.pop("cpuCount"), data.pop("memoryMB")
        return data | {"size": {"tier": _find_smallest_tier(cpus, memory_mib)} if cpus or memory_mib else {}}


class SandboxInput(SandboxSizeInput):
    templateID = serializers.CharField(max_length=200, default=BASE)
    timeout = TimeoutField(default=DEFAULT_TIMEOUT_S)
    metadata = serializers.DictField(default=dict)
    envVars = EnvsField(default=dict)
    volumeMounts = mounts_field()
    autoPause = serializers.BooleanField(default=False)
    autoPauseMemory = serializers.BooleanField(default=True)
    autoResume = AutoResumeInput(default={"enabled": False})
    pausedRetentionSeconds = RetentionField(default=None)
    mcp = serializers.JSONField(required=False, allow_null=True)  # The SDK starts its own gateway with it.
    allow_internet_access = serializers.BooleanField(default=None, allow_null=True)
    network = NetworkInput(default={"allowPublicTraffic": True})

    validate_metadata = SessionInput.validate_metadata

    def validate(self, data: dict[str, Any]) -> dict[str, Any]:
        """Add `pause_policy`, which has the session's columns for the options about pausing."""
        on_pause = OnTimeout.PAUSE if data["autoPauseMemory"] else OnTimeout.SLEEP
        policy = {
            "on_timeout": on_pause if data["autoPause"] else OnTimeout.END,
            "auto_resume_s": max(data["timeout"], DEFAULT_TIMEOUT_S)
            if data["autoResume"]["enabled"]
            else None,
            "paused_retention_s": data["pausedRetentionSeconds"],
        }
        return super().validate(data) | {"pause_policy": policy}


class SandboxInputV1(SandboxInput):
    """What SDKs before 2.51 send."""

    secure = serializers.BooleanField(required=False)  # Every sandbox needs its token.

    def validate_allow_internet_access(self, is_allowed: bool | None) -> bool | None:
        """Return None for True, which these SDKs send even if the caller has said nothing."""
        return None if is_allowed else is_allowed


class TimeoutInput(SdkInput):
    timeout = TimeoutField(min_value=0)


class RetentionInput(SdkInput):
    pausedRetentionSeconds = RetentionField()


class PauseInput(SdkInput):
    memory = serializers.BooleanField(default=True)
    requireHealthyGuest = serializers.BooleanField(default=False)


class ConnectInput(SandboxSizeInput):
    timeout = TimeoutField(default=DEFAULT_TIMEOUT_S)
    memory = serializers.BooleanField(default=True)


class ForkInput(SdkInput):
    timeout = TimeoutField(default=DEFAULT_TIMEOUT_S)
    count = serializers.IntegerField(min_value=1, max_value=MAX_FORKS, default=1)


class MetricsQuery(Filters):
    start = serializers.FloatField(default=0)
    end = serializers.FloatField(default=math.inf)


class SandboxSnapshotInput(SdkInput):
    name = NameField(default="")
    memory = serializers.BooleanField(default=False)

    def validate_memory(self, is_kept: bool) -> bool:
        if is_kept:
            raise Unsupported("a snapshot of memory", "A snapshot has only the workspace's files.")
        return is_kept


class PageQuery(Filters):
    limit = serializers.IntegerField(min_value=1, max_value=1000, default=100)
    nextToken = NameField(required=False)


class SandboxQuery(PageQuery):
    metadata = serializers.CharField(required=False)
    state = serializers.RegexField(r"\A(running|paused)(,(running|paused))*\Z", default="running,paused")
    template = NameField(required=False)
    startedAfter = MomentField(required=False)
    order = ChoiceField(["asc", "desc"], required=False)

    def validate_metadata(self, query: str) -> dict[str, str]:
        """Parse the filter, which is a query string whose names and values are percent-encoded twice."""
        metadata = {unquote(name): unquote(value) for name, value in parse_qsl(query, keep_blank_values=True)}
        check_text([*metadata, *metadata.values()])
        return metadata


class SandboxSnapshotQuery(PageQuery):
    sandboxID = NameField(required=False)
    name = NameField(required=False)


def check_fits_template(template: Template, body: dict[str, Any]) -> None:
    """Raise Invalid if a new sandbox sets a variable that its template reserves."""
    definition = template.definition
    reserved_name = next(filter(VariablesField.reserved.fullmatch, body["envVars"]), None)
    if reserved_name and (definition.ports or definition.services):
        raise Invalid.field(
            "envs", f"{reserved_name} is set by Kimo, since the template {template} has ports."
        )


def _find_smallest_tier(cpus: int, memory_mib: int) -> int:
    """Return the number of the tier with the least memory that is large enough, or raise Invalid."""
    tiers = [(memory, cpu, number) for number, (cpu, memory, _) in enumerate(settings.TIERS, 1)]
    for memory, cpu, number in sorted(tiers):
        if memory >= memory_mib and cpu >= cpus:
            return number
    sizes = "; ".join(f"{cpu:g} CPUs and {memory} MiB" for memory, cpu, _ in tiers)
    raise Invalid(f"No tier is that large. They have {sizes}.")
