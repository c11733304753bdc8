"""The address ranges that a template's `egress` comes to."""

from collections.abc import Iterable
from ipaddress import ip_network
from typing import Any

EVERYWHERE = ("0.0.0.0/0", "2000::/3")
# Where clouds serve a node's credentials: link-local ranges, and one address each of AWS and Azure.
METADATA = ("169.254.0.0/16", "fe80::/10", "fd00:ec2::254/128", "168.63.129.16/32")
PRIVATE = (
    *("0.0.0.0/8", "10.0.0.0/8", "100.64.0.0/10", "127.0.0.0/8", "172.16.0.0/12"),
    *("192.0.0.0/24", "192.168.0.0/16", "198.18.0.0/15", "224.0.0.0/3"),
)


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
