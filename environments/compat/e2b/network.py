"""Translates between E2B's `allow_out` and `deny_out` and a session's own `egress`."""

from typing import Any

from rest_framework import serializers

from environments.catalog.fields import MAX_DESTINATIONS, normalize_destinations
from environments.catalog.models import Template
from environments.catalog.pods import allowed_egress
from environments.kinds.sandboxes.egress import policy
from environments.kinds.sandboxes.models import Session
from environments.runtime import egress
from kimo.core.errors import Invalid

ALL_TRAFFIC = "0.0.0.0/0"
# For each option of `network` that has no counterpart: what the SDK calls it, and what to do instead.
UNSUPPORTED_NETWORK_OPTIONS = {
    "rules": ("`rules`", "Kimo does not decrypt TLS, so it cannot add headers. Pass secrets as `envs`."),
    "egressProxy": ("`egress_proxy`", "Allow the proxy's address, and set HTTPS_PROXY in `envs`."),
    "dnsServers": ("`dns_servers`", "Kimo resolves the names in `allow_out`. Add other servers to that."),
}


class DestinationsField(serializers.ListField):
    """A list of addresses, CIDRs and, if it `has_names`, host names and wildcards."""

    child = serializers.CharField(max_length=300)

    def __init__(self, *, has_names: bool) -> None:
        super().__init__(default=list, allow_null=True)
        self._has_names = has_names

    def to_internal_value(self, data: Any) -> list[str]:
        entries = normalize_destinations(super().to_internal_value(data))
        rules = egress.parse(tuple(entries))
        if rules.excluded or (rules.has_dns and not self._has_names):
            kinds = "addresses, CIDRs and host names" if self._has_names else "addresses and CIDRs"
            raise serializers.ValidationError(f"It can have only {kinds}.")
        return entries


def to_columns(template: Template, network: dict[str, Any], has_internet: bool | None) -> dict[str, Any]:
    """Return a new session's columns for these options. Without internet or `allowOut`, it is offline."""
    allowed = to_egress(template, network, has_internet)
    return {"offline": True} if has_internet is False and allowed is False else {"egress": allowed}


def to_egress(template: Template, network: dict[str, Any], has_internet: bool | None) -> policy.StoredEgress:
    """Return the egress that opens `allowOut`, and all else of the template's but `denyOut`.

    None means the template's. Raises Invalid if the rules cannot be kept.
    """
    allowed, denied = network.get("allowOut") or [], network.get("denyOut") or []
    limit = allowed_egress(template)
    if (has_internet or ALL_TRAFFIC in allowed) and not limit:
        raise Invalid.field("allow_internet_access", f"The template {template} has no `egress`.")
    if ALL_TRAFFIC in allowed or egress.ANYWHERE in allowed:  # What is allowed wins.
        return None
    if has_internet is False or ALL_TRAFFIC in denied:
        return _to_stored(allowed)
    if names := egress.parse(tuple(allowed)).names:
        message = f"Allowing {names[0]} restricts nothing unless `deny_out` has ALL_TRAFFIC. Add that."
        raise Invalid.field("allow_out", message)
    if not (allowed or denied):
        return None
    own = egress.parse(limit)
    kept = [part for cidr in own.networks for part in egress.subtract(cidr, denied)]
    kept += [each for each in egress.entries_of(limit) if each not in own.networks]
    return _to_stored([*allowed, *kept, *(egress.EXCEPT + cidr for cidr in denied if own.has_dns)])


def dump_network(session: Session) -> dict[str, Any]:
    """Return the fields of a sandbox's details that say what it may reach, and who may reach it."""
    rules = egress.parse(in_force := policy.in_force(session))
    lists = {
        "allowOut": [*rules.names, *map(_shorten, rules.networks)],
        "denyOut": list(map(_shorten, rules.excluded)) if rules.is_open else [ALL_TRAFFIC],
    }
    network = {name: entries for name, entries in lists.items() if entries}
    return {
        "network": network | {"allowPublicTraffic": session.public},
        "allowInternetAccess": bool(in_force),
    }


def _to_stored(entries: list[str]) -> bool | list[str]:
    allowed = egress.from_entries(entries)
    if len(egress.entries_of(allowed)) > 2 * MAX_DESTINATIONS + 1:
        raise Invalid.field("deny_out", "It cuts the template's `egress` into too many ranges.")
    return allowed if isinstance(allowed, bool) else list(allowed)


def _shorten(cidr: str) -> str:
    """Return a CIDR of one address as that address, which is how callers give it."""
    return cidr.removesuffix("/128" if ":" in cidr else "/32")
