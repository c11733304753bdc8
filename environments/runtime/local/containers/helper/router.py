"""A pod's router: a second network namespace, whose routing rules decide where the pod's packets go.

Rules in the pod's own namespace would not hold: any process can skip the routing table by binding its socket
to an interface. A packet is forwarded to pasta, refused, or given to a socket here, for the egress filter.
"""

import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from environments.runtime.local.containers import syscalls
from environments.runtime.local.containers.helper import netlink
from environments.runtime.local.containers.helper.relay import Relay

POD_INTERFACE, ROUTER_INTERFACE = "eth0", "pod"
DNS_PORT, FILTERED_PORTS = 53, (53, 80, 443)
# The first priority of each of two sets of rules, which take turns. The main table's rule is at 32766.
PRIORITIES = (1, 16000)
SENDER_BYTES = 6
MAX_DATAGRAM_BYTES = 2**16

Rule = tuple[str, int, str]


class PodRouter:
    def __init__(self, addresses: list[str], rules: list[Rule]) -> None:
        """Create the router's namespace, and link the pod's to it. Raises OSError."""
        self._pod, self._rules = os.open("/proc/self/ns/net", os.O_RDONLY), list[tuple[int, Rule]]()
        syscalls.unshare(syscalls.NEW_NET)
        try:
            self.descriptor = os.open("/proc/self/ns/net", os.O_RDONLY)
            netlink.add_veth(ROUTER_INTERFACE, POD_INTERFACE, self._pod)
            netlink.bring_up("lo")
            netlink.bring_up(ROUTER_INTERFACE)
            for address in addresses:
                netlink.add_route(ROUTER_INTERFACE, address)
                set_sysctl(f"net/ipv{6 if ':' in address else 4}/conf/all/forwarding", "1")
        finally:
            syscalls.set_namespace(self._pod)
        self.replace_rules(rules)
        netlink.bring_up(POD_INTERFACE)
        for address in addresses:
            netlink.add_address(POD_INTERFACE, address)
            netlink.add_route(POD_INTERFACE, "::/0" if ":" in address else "0.0.0.0/0")

    def replace_rules(self, rules: list[Rule]) -> None:
        """Put these rules in force. They must end with ones that match all. Raises OSError.

        Each set grows and shrinks at its end, so the old or the new set decides each packet meanwhile.
        """
        first = PRIORITIES[bool(self._rules) and self._rules[0][0] == PRIORITIES[0]]
        old, self._rules = self._rules, list(enumerate(rules, first))
        with self._entered():
            for order, rule in self._rules:
                netlink.change_rule(netlink.NEW_RULE, order, ROUTER_INTERFACE, *rule)
            for order, rule in reversed(old):
                netlink.change_rule(netlink.DELETE_RULE, order, ROUTER_INTERFACE, *rule)

    def relay_to_filter(self, relay: Relay, name_server: str, path: str, datagrams: socket.socket) -> None:
        """Relay what the rules send to the filter: connections to `path`, and DNS queries to `datagrams`.

        Each datagram there begins with the pod's address and port. Raises OSError.
        """
        with self._entered():
            netlink.add_filter_route()
            for port in FILTERED_PORTS:
                listener = _bind_transparently(socket.SOCK_STREAM, "0.0.0.0", port)
                listener.listen(1024)
                relay.listen_outward(listener, path)
            queries = _bind_transparently(socket.SOCK_DGRAM, name_server, DNS_PORT)

        def pass_query() -> None:
            with suppress(OSError):
                data, (address, port) = queries.recvfrom(MAX_DATAGRAM_BYTES)
                datagrams.send(socket.inet_aton(address) + port.to_bytes(2) + data)

        def pass_response() -> None:
            with suppress(OSError):
                data = datagrams.recv(SENDER_BYTES + MAX_DATAGRAM_BYTES)
                sender = socket.inet_ntoa(data[:4]), int.from_bytes(data[4:SENDER_BYTES])
                queries.sendto(data[SENDER_BYTES:], sender)

        relay.on_readable(queries, pass_query)
        relay.on_readable(datagrams, pass_response)

    @contextmanager
    def _entered(self) -> Iterator[None]:
        """Be in the router's namespace during the block."""
        syscalls.set_namespace(self.descriptor)
        try:
            yield
        finally:
            syscalls.set_namespace(self._pod)


def set_sysctl(name: str, value: str) -> None:
    with open(f"/proc/sys/{name}", "w") as sysctl:
        sysctl.write(value)


def _bind_transparently(kind: int, address: str, port: int) -> socket.socket:
    """Return a bound socket that may answer from an address which no interface has."""
    bound = socket.socket(socket.AF_INET, kind)
    bound.setsockopt(socket.SOL_IP, socket.IP_TRANSPARENT, 1)
    bound.bind((address, port))
    return bound
