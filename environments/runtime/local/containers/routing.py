"""Turns a pod's egress settings into the rules of its router."""

import socket
from collections.abc import Iterable
from contextlib import suppress
from ipaddress import ip_address, ip_network
from typing import NamedTuple

import psutil

from environments.runtime import egress
from environments.runtime.spec import MACHINE_HOST, PodSpec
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
    allow: bool


class Endpoint(NamedTuple):
    """A server that a pod may reach wherever it is, such as a package index."""

    host: str
    address: str
    """The address at which a pod reaches the server."""
    port: int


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


def build_rules(spec: PodSpec, endpoints: Iterable[Endpoint]) -> list[RoutingRule]:
    """Return the pod's routing rules in order. The first that matches a packet's destination decides."""
    rules = [RoutingRule(each.address, each.port, True) for each in endpoints]
    rules += [RoutingRule(NAME_SERVER, 0, True)] if spec.egress is True else []
    rules += [RoutingRule(network, 0, False) for network in (*ALWAYS_BLOCKED, *_host_addresses())]
    # A list has fewer exceptions than `true`, so it must come first.
    for allowed in (spec.extra_egress, spec.egress):
        for block in egress.ip_blocks(allowed, ()):
            rules += [RoutingRule(network, 0, False) for network in block.get("except", ())]
            rules.append(RoutingRule(block["cidr"], 0, True))
    return [*dict.fromkeys(rules), RoutingRule("0.0.0.0/0", 0, False), RoutingRule("::/0", 0, False)]


def hosts_file(hostname: str, endpoints: Iterable[Endpoint]) -> str:
    """Return a pod's /etc/hosts. It pins private endpoints to the addresses that its rules allow."""
    lines = ["127.0.0.1 localhost", "::1 localhost ip6-localhost", f"{POD_ADDRESSES[0]} {hostname}"]
    lines += [f"{HOST_LOOPBACK} {MACHINE_HOST}"]
    lines += [
        f"{address} {host}"
        for host, address, _ in endpoints
        if (address == HOST_LOOPBACK or not ip_address(address).is_global) and host != "localhost"
    ]
    return "".join(f"{line}\n" for line in dict.fromkeys(lines))


def _host_addresses() -> list[str]:
    """Return the host's own addresses. For IPv6 that is each whole /64, since the host adds new ones."""
    addresses = [each for interface in psutil.net_if_addrs().values() for each in interface]
    ipv4 = [each.address for each in addresses if each.family == socket.AF_INET]
    ipv6 = [each.address.partition("%")[0] for each in addresses if each.family == socket.AF_INET6]
    return ipv4 + [str(ip_network(f"{address}/64", strict=False)) for address in ipv6]
