"""Which addresses a webhook may reach. A tenant chooses the URL, and Kimo calls it from the inside."""

import socket
from ipaddress import IPv4Address, IPv6Address, ip_address, ip_network
from typing import Any

from django.conf import settings

from kimo.core import networks

NAT64 = ip_network("64:ff9b::/96")


class Blocked(OSError):
    def __init__(self, address: str) -> None:
        super().__init__(
            f"{address} is not a public address, and is not in the operator's KIMO_WEBHOOK_ALLOWED_NETWORKS"
        )


def check(address: str) -> None:
    """Raises Blocked, or ValueError if this is no IP address."""
    ip = _unwrapped(ip_address(address))
    if _is_in(ip, settings.WEBHOOK_ALLOWED_NETWORKS):
        return
    closed = (*networks.PRIVATE, *networks.METADATA, *settings.KUBERNETES["cluster_networks"])
    if not (ip.is_global and _is_in(ip, networks.EVERYWHERE)) or _is_in(ip, closed):
        raise Blocked(address)


def open_socket(address_info: tuple[Any, ...]) -> socket.socket:
    """Called for each connection with the very address that it goes to, whatever DNS said before."""
    family, kind, protocol, _, (address, *_) = address_info
    try:
        check(address)
    except ValueError:  # A spelling that only the C library understands.
        raise Blocked(address) from None
    return socket.socket(family, kind, protocol)


def _unwrapped(ip: IPv4Address | IPv6Address) -> IPv4Address | IPv6Address:
    """Some IPv6 addresses are only a way to reach an IPv4 one."""
    if isinstance(ip, IPv4Address):
        return ip
    return IPv4Address(ip.packed[-4:]) if ip in NAT64 else ip.ipv4_mapped or ip.sixtofour or ip


def _is_in(ip: IPv4Address | IPv6Address, cidrs: tuple[str, ...]) -> bool:
    return any(ip in ip_network(cidr) for cidr in cidrs)
