"""The few rtnetlink requests that set up a pod's network. See rtnetlink(7)."""

import os
import socket
import struct

NEW_LINK, NEW_ADDRESS, NEW_ROUTE, NEW_RULE, DELETE_RULE = 16, 20, 24, 32, 33
REQUEST_WITH_ACK, CREATE = 0x5, 0x400
LINK_ADDRESS, LINK_NAME, LINK_MTU, LINK_INFO, LINK_NAMESPACE = 1, 3, 4, 18, 28
LINK_UP, LINK_NO_ARP = 0x1, 0x80
MAIN_TABLE, FILTER_TABLE, LOOK_UP, PROHIBIT = 254, 100, 1, 8
ALLOW, DENY, FILTER = "allow", "deny", "filter"
# Both ends of a veth have this address, so that neither needs ARP or neighbour discovery.
HARDWARE_ADDRESS = bytes.fromhex("026b696d6f00")
MTU = 65520


def add_veth(name: str, peer_name: str, peer_namespace: int) -> None:
    """Create a pair of linked interfaces, with the peer in the network namespace of that descriptor."""
    kind, data, peer = 1, 2, 1
    far_end = _pack_link(peer_name) + _pack_int(LINK_NAMESPACE, peer_namespace)
    info = _pack_attr(kind, b"veth") + _pack_attr(data, _pack_attr(peer, far_end))
    _send_request(NEW_LINK, _pack_link(name) + _pack_attr(LINK_INFO, info))


def bring_up(name: str) -> None:
    _send_request(NEW_LINK, struct.pack("BxHiII", 0, 0, socket.if_nametoindex(name), LINK_UP, LINK_UP))


def add_address(name: str, address: str) -> None:
    """Give an interface one address, with no subnet."""
    family, packed, bits = _parse_network(address)
    local, no_duplicate_detection = 2, 0x2
    header = struct.pack("BBBBI", family, bits, no_duplicate_detection, 0, socket.if_nametoindex(name))
    _send_request(NEW_ADDRESS, header + _pack_attr(local, packed))


def add_route(name: str, network: str) -> None:
    """Route a network through an interface."""
    family, packed, bits = _parse_network(network)
    destination, interface, static, unicast = 1, 4, 4, 1
    header = struct.pack("8BI", family, bits, 0, 0, MAIN_TABLE, static, 0, unicast, 0)
    through = _pack_int(interface, socket.if_nametoindex(name))
    _send_request(NEW_ROUTE, header + _pack_attr(destination, packed) + through)


def add_filter_route() -> None:
    """Make every IPv4 address a local one, for the packets that a rule sends to FILTER_TABLE."""
    interface, static, host_scope, local = 4, 4, 254, 2
    header = struct.pack("8BI", socket.AF_INET, 0, 0, 0, FILTER_TABLE, static, host_scope, local, 0)
    _send_request(NEW_ROUTE, header + _pack_int(interface, socket.if_nametoindex("lo")))


def change_rule(change: int, order: int, name: str, network: str, port: int, action: str) -> None:
    """Add or delete a routing rule for traffic from an interface to a network. Port 0 is any.

    `change` is NEW_RULE or DELETE_RULE. A port is TCP's, and with the action FILTER also UDP's.
    """
    family, packed, bits = _parse_network(network)
    destination, arrives_on, priority, protocol, port_range = 1, 3, 6, 22, 24
    table, kind = {ALLOW: (MAIN_TABLE, LOOK_UP), FILTER: (FILTER_TABLE, LOOK_UP), DENY: (0, PROHIBIT)}[action]
    body = struct.pack("8BI", family, bits, 0, 0, table, 0, 0, kind, 0) + _pack_int(priority, order)
    body += _pack_attr(arrives_on, name.encode() + b"\0") + _pack_attr(destination, packed)
    if port:
        body += b"" if action == FILTER else _pack_attr(protocol, bytes([socket.IPPROTO_TCP]))
        body += _pack_attr(port_range, struct.pack("HH", port, port))
    _send_request(change, body)


def _pack_link(name: str) -> bytes:
    """Return the netlink description of one end of a veth pair: no ARP, a fixed address and a large MTU."""
    header = struct.pack("BxHiII", 0, 0, 0, LINK_NO_ARP, LINK_NO_ARP)
    named = _pack_attr(LINK_NAME, name.encode() + b"\0")
    return header + named + _pack_attr(LINK_ADDRESS, HARDWARE_ADDRESS) + _pack_int(LINK_MTU, MTU)


def _parse_network(network: str) -> tuple[int, bytes, int]:
    """Return the address family, the packed address and the prefix length of a CIDR or a single address."""
    address, _, bits = network.partition("/")
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    packed = socket.inet_pton(family, address)
    return family, packed, int(bits or 8 * len(packed))


def _pack_attr(kind: int, value: bytes) -> bytes:
    """Return a netlink attribute: its length, its type and its value, padded to 4 bytes."""
    return struct.pack("HH", 4 + len(value), kind) + value + bytes(-len(value) % 4)


def _pack_int(kind: int, value: int) -> bytes:
    return _pack_attr(kind, struct.pack("I", value))


def _send_request(kind: int, body: bytes) -> None:
    """Send an rtnetlink request and wait for the reply. Raises OSError if the kernel rejects it."""
    flags = REQUEST_WITH_ACK | (0 if kind == DELETE_RULE else CREATE)
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, socket.NETLINK_ROUTE) as kernel:
        kernel.send(struct.pack("IHHII", 16 + len(body), kind, flags, 0, 0) + body)
        if error := -struct.unpack_from("i", kernel.recv(4096), 16)[0]:
            raise OSError(error, os.strerror(error))
