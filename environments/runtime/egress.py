"""Turns a template's `egress` into the address ranges that its pods may reach."""

from collections.abc import Iterable
from ipaddress import ip_network
from typing import Any

from kimo.core.networks import EVERYWHERE, METADATA, PRIVATE


def ip_blocks(allowed: bool | tuple[str, ...], cluster_networks: Iterable[str]) -> list[dict[str, Any]]:
    """Return the NetworkPolicy ipBlocks that open the `allowed` CIDRs, or for True, all public addresses.

    A CIDR may be private, but clouds' metadata addresses and `cluster_networks` are always left out.
    """
    cidrs, closed = (allowed, ()) if isinstance(allowed, tuple) else (EVERYWHERE if allowed else (), PRIVATE)
    denied: list[Any] = [ip_network(cidr) for cidr in (*closed, *METADATA, *cluster_networks)]
    result = []
    for network in map(ip_network, cidrs):
        overlaps = [each for each in denied if each.version == network.version and each.overlaps(network)]
        if not any(each.supernet_of(network) for each in overlaps):
            exceptions = {"except": [str(each) for each in overlaps]} if overlaps else {}
            result.append({"cidr": str(network), **exceptions})
    return result


def find_private(allowed: bool | tuple[str, ...]) -> list[str]:
    """Return those of the `allowed` CIDRs that have any address that is not public."""
    cidrs = allowed if isinstance(allowed, tuple) else ()
    return [cidr for cidr in cidrs if _public_parts(cidr) != [str(ip_network(cidr))]]


def without_private(allowed: bool | tuple[str, ...]) -> bool | tuple[str, ...]:
    """Return `allowed` with each CIDR cut down to its public addresses."""
    if not isinstance(allowed, tuple):
        return allowed
    return tuple(part for cidr in allowed for part in _public_parts(cidr))


def _public_parts(cidr: str) -> list[str]:
    """Return the CIDRs that together have just the public addresses of this one."""
    network: Any = ip_network(cidr)
    public = [each for each in map(ip_network, EVERYWHERE) if each.overlaps(network)]
    parts: list[Any] = [max(network, each, key=lambda one: one.prefixlen) for each in public]
    for closed in map(ip_network, PRIVATE):
        for part in [each for each in parts if each.overlaps(closed)]:
            parts.remove(part)
            parts += [] if part.subnet_of(closed) else part.address_exclude(closed)
    return [str(part) for part in sorted(parts)]
