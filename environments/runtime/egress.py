"""The address ranges that a template's `egress` comes to."""

from collections.abc import Iterable
from ipaddress import ip_network
from typing import Any

from kimo.core.networks import EVERYWHERE, METADATA, PRIVATE


def blocks(allowed: bool | tuple[str, ...], cluster_networks: Iterable[str]) -> list[dict[str, Any]]:
    """A list may name private ranges. Nothing opens a cloud's metadata, or the cluster's own."""
    wanted, closed = (allowed, ()) if isinstance(allowed, tuple) else (EVERYWHERE if allowed else (), PRIVATE)
    holes: list[Any] = [ip_network(cidr) for cidr in (*closed, *METADATA, *cluster_networks)]
    result = []
    for network in map(ip_network, wanted):
        touching = [hole for hole in holes if hole.version == network.version and hole.overlaps(network)]
        if not any(hole.supernet_of(network) for hole in touching):
            exceptions = {"except": [str(hole) for hole in touching]} if touching else {}
            result.append({"cidr": str(network), **exceptions})
    return result
