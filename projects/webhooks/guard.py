"""Protection against server-side request forgery: a tenant chooses a webhook's URL, and Kimo calls it."""

import socket
from ipaddress import IPv4Address, IPv6Address, ip_address, ip_network
from typing import Any

from django.conf import settings

from kimo.core import networks

NAT64 = ip_network("64:ff9b::/96")


class BlockedAddress(OSError):
    def __init__(self, address: str) -> None:
        super().__init__(
            f"{address} is not a public address, and is not in the operator's KIMO_WEBHOOK_ALLOWED_NETWORKS"
        )


def check_address(address: str) -> None:
    """Raise BlockedAddress unless webhooks may connect to this IP address, or ValueError if it is not one."""
    ip = _unwrap_ipv4(ip_address(address))
    if _is_in(ip, settings.WEBHOOK_ALLOWED_NETWORKS):
        return
    denied = (*networks.PRIVATE, *networks.METADATA, *settings.KUBERNETES["cluster_networks"])
    if not (ip.is_global and _is_in(ip, networks.EVERYWHERE)) or _is_in(ip, denied):
        raise BlockedAddress(address)


def open_socket(address_info: tuple[Any, ...]) -> socket.socket:
    """Return an unconnected socket for a getaddrinfo() result, or raise BlockedAddress for its address.

    This checks the address of each connection, so a DNS record that changes cannot get around it.
    """
    family, kind, protocol, _, (address, *_) = address_info
    try:
        check_address(address)
    except ValueError:  # A spelling that only the C library understands.
        raise BlockedAddress(address) from None
    return socket.socket(family, kind, protocol)


def _unwrap_ipv4(ip: IPv4Address | IPv6Address) -> IPv4Address | IPv6Address:
    """Return the IPv4 address inside a NAT64, IPv4-mapped or 6to4 address, and any other as it is."""
    if isinstance(ip, IPv4Address):
        return ip
    return IPv4Address(ip.packed[-4:]) if ip in NAT64 else ip.ipv4_mapped or ip.sixtofour or ip


def _is_in(ip: IPv4Address | IPv6Address, cidrs: tuple[str, ...]) -> bool:
    return any(ip in ip_network(cidr) for cidr in cidrs)
