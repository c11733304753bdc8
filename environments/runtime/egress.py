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
