"""From a pod's egress to the rules of its router."""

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
MACHINE_LOOPBACK = "192.0.0.132"
# These lead to the machine itself, or to everything near it.
NEVER_OPEN = ("0.0.0.0/8", "127.0.0.0/8", "192.0.0.128/28", "224.0.0.0/3", "::/64", "ff00::/8")


class Rule(NamedTuple):
    network: str
    port: int
    """0 means every port and protocol."""
    allow: bool


class Endpoint(NamedTuple):
    """A server that a pod may reach wherever it is, such as a package index."""

    host: str
    address: str
    """As a pod reaches it."""
    port: int


def resolve(hosts_and_ports: Iterable[tuple[str, int]]) -> list[Endpoint]:
    """Look up each host on the machine, and return its endpoints. A host that is not found has none."""
    found = []
    for host, port in hosts_and_ports:
        with suppress(OSError, UnicodeError):
            for *_, (text, *_) in socket.getaddrinfo(host, port, type=socket.SOCK_STREAM):
                address = ip_address(text)
                if address.is_loopback:
                    found.append(Endpoint(host, MACHINE_LOOPBACK, port))
                elif not any(address in ip_network(network) for network in (*METADATA, *NEVER_OPEN)):
                    found.append(Endpoint(host, str(address), port))
    return list(dict.fromkeys(found))


def rules(spec: PodSpec, endpoints: Iterable[Endpoint]) -> list[Rule]:
    """Return the rules in order. The first that matches a packet's destination decides."""
    found = [Rule(each.address, each.port, True) for each in endpoints]
    found += [Rule(NAME_SERVER, 0, True)] if spec.egress is True else []
    found += [Rule(network, 0, False) for network in (*NEVER_OPEN, *_machine_addresses())]
    # A list has fewer exceptions than `true`, so it must come first.
    for allowed in (spec.further_egress, spec.egress):
        for block in egress.blocks(allowed, ()):
            found += [Rule(network, 0, False) for network in block.get("except", ())]
            found.append(Rule(block["cidr"], 0, True))
    return [*dict.fromkeys(found), Rule("0.0.0.0/0", 0, False), Rule("::/0", 0, False)]


def hosts_file(hostname: str, endpoints: Iterable[Endpoint]) -> str:
    """Return a pod's /etc/hosts. It pins private endpoints to the addresses that its rules allow."""
    lines = ["127.0.0.1 localhost", "::1 localhost ip6-localhost", f"{POD_ADDRESSES[0]} {hostname}"]
    lines += [f"{MACHINE_LOOPBACK} {MACHINE_HOST}"]
    lines += [
        f"{address} {host}"
        for host, address, _ in endpoints
        if (address == MACHINE_LOOPBACK or not ip_address(address).is_global) and host != "localhost"
    ]
    return "".join(f"{line}\n" for line in dict.fromkeys(lines))


def _machine_addresses() -> list[str]:
    """Return the machine's own addresses. For IPv6 that is each /64, where it takes new ones as it runs."""
    every = [each for interface in psutil.net_if_addrs().values() for each in interface]
    return [each.address for each in every if each.family == socket.AF_INET] + [
        str(ip_network(f"{each.address.partition('%')[0]}/64", strict=False))
        for each in every
        if each.family == socket.AF_INET6
    ]
