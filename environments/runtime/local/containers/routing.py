"""Turns a pod's egress settings into the rules of its router."""

import socket
from collections.abc import Iterable
from contextlib import suppress
from ipaddress import ip_address, ip_network
from typing import NamedTuple

from environments.runtime import egress
from environments.runtime.egress import DNS_PORT, HTTP_PORT, TLS_PORT, Egress
from environments.runtime.egress_filter.upstream import own_addresses
from environments.runtime.local.containers.helper.netlink import ALLOW, DENY, FILTER
from environments.runtime.spec import MACHINE_HOST
from kimo.core.networks import METADATA

# Every pod has the same addresses, since no two share a network. The IPv4 range is reserved and not routed.
POD_ADDRESSES = ("192.0.0.130", "fd6b:696d:6f00::130")
ROUTER_ADDRESSES = ("192.0.0.133", "fd6b:696d:6f00::133")
GATEWAY_ADDRESSES = ("192.0.0.134", "fe80::1")
NAME_SERVER = "192.0.0.131"
HOST_LOOPBACK = "192.0.0.132"
# These lead to the host itself, or to all of its neighbours by multicast or broadcast.
ALWAYS_BLOCKED = ("0.0.0.0/8", "127.0.0.0/8", "192.0.0.128/28", "224.0.0.0/3", "::/64", "ff00::/8")


class RoutingRule(NamedTuple):
    network: str
    port: int
    """0 means every port and protocol."""
    action: str
    """ALLOW, DENY, or FILTER for what goes to the egress filter."""


class Endpoint(NamedTuple):
    """A server that a pod may reach wherever it is, such as a package index."""

    host: str
    address: str
    """The address at which a pod reaches the server."""
    port: int

    @property
    def can_be_filtered(self) -> bool:
        """Whether the egress filter can tell its connections from those for other sites at its address."""
        is_named = egress.is_host_name(self.host) and self.address != HOST_LOOPBACK
        return is_named and self.port in (HTTP_PORT, TLS_PORT)

    @property
    def is_pinned(self) -> bool:
        """Whether a pod's /etc/hosts has it, so that the pod uses the address that its rules name."""
        is_ordinary = ip_address(self.address).is_global and self.port in (HTTP_PORT, TLS_PORT)
        return self.host != "localhost" and (self.address == HOST_LOOPBACK or not is_ordinary)


def resolve(hosts_and_ports: Iterable[tuple[str, int]]) -> list[Endpoint]:
    """Look each name up in DNS, and return its endpoints but those at metadata or blocked addresses."""
    endpoints = []
    for host, port in hosts_and_ports:
        with suppress(OSError, UnicodeError):
            for *_, (text, *_) in socket.getaddrinfo(host, port, type=socket.SOCK_STREAM):
                address = ip_address(text)
                if address.is_loopback:
                    endpoints.append(Endpoint(host, HOST_LOOPBACK, port))
                elif not any(address in ip_network(network) for network in (*METADATA, *ALWAYS_BLOCKED)):
                    endpoints.append(Endpoint(host, str(address), port))
    return list(dict.fromkeys(endpoints))


def build_rules(
    allowed: Egress, extra: tuple[str, ...], opened: Iterable[Endpoint], filtered: Iterable[Endpoint]
) -> list[RoutingRule]:
    """Return a pod's routing rules in order. The first that matches a packet's destination decides.

    The pod reaches the `opened` endpoints directly, and the `filtered` ones through the egress filter.
    """
    own = egress.parse(allowed)
    rules = [RoutingRule(each.address, each.port, ALLOW) for each in opened]
    rules += [RoutingRule(each.address, each.port, FILTER) for each in filtered if ":" not in each.address]
    if own.names:
        rules += [RoutingRule(NAME_SERVER, port, FILTER) for port in (DNS_PORT, HTTP_PORT, TLS_PORT)]
    elif own.is_open:
        rules.append(RoutingRule(NAME_SERVER, 0, ALLOW))
    rules += [RoutingRule(network, 0, DENY) for network in (*ALWAYS_BLOCKED, *own_addresses())]
    # A listed CIDR has fewer exceptions than `true`, so it must come first.
    for block in (*egress.ip_blocks(extra, ()), *egress.ip_blocks(allowed, ())):
        rules += [RoutingRule(network, 0, DENY) for network in block.get("except", ())]
        rules.append(RoutingRule(block["cidr"], 0, ALLOW))
    return [*dict.fromkeys(rules), RoutingRule("0.0.0.0/0", 0, DENY), RoutingRule("::/0", 0, DENY)]


def hosts_file(hostname: str, endpoints: Iterable[Endpoint]) -> str:
    """Return a pod's /etc/hosts. It pins private endpoints to the addresses that its rules allow."""
    lines = ["127.0.0.1 localhost", "::1 localhost ip6-localhost", f"{POD_ADDRESSES[0]} {hostname}"]
    lines += [f"{HOST_LOOPBACK} {MACHINE_HOST}"]
    lines += [f"{each.address} {each.host}" for each in endpoints if each.is_pinned]
    return "".join(f"{line}\n" for line in dict.fromkeys(lines))
