"""The few rtnetlink requests that set up a pod's network. See rtnetlink(7)."""

import os
import socket
import struct

NEW_LINK, NEW_ADDRESS, NEW_ROUTE, NEW_RULE = 16, 20, 24, 32
REQUEST_WITH_ACK, CREATE = 0x5, 0x400
LINK_ADDRESS, LINK_NAME, LINK_MTU, LINK_INFO, LINK_NAMESPACE = 1, 3, 4, 18, 28
LINK_UP, LINK_NO_ARP = 0x1, 0x80
MAIN_TABLE, LOOK_UP, PROHIBIT = 254, 1, 8
# Both ends of a veth have this address, so that neither needs ARP or neighbour discovery.
HARDWARE_ADDRESS = bytes.fromhex("026b696d6f00")
MTU = 65520


def add_veth(name: str, peer_name: str, peer_namespace: int) -> None:
    """Create a pair of linked interfaces, with the peer in the network namespace of that descriptor."""
    kind, data, peer = 1, 2, 1
    far_end = _link(peer_name) + _number(LINK_NAMESPACE, peer_namespace)
    info = _attribute(kind, b"veth") + _attribute(data, _attribute(peer, far_end))
    _request(NEW_LINK, _link(name) + _attribute(LINK_INFO, info))


def set_up(name: str) -> None:
    """Bring an interface up."""
    _request(NEW_LINK, struct.pack("BxHiII", 0, 0, socket.if_nametoindex(name), LINK_UP, LINK_UP))


def add_address(name: str, address: str) -> None:
    """Give an interface one address, with no subnet."""
    family, packed, bits = _parse(address)
    local, no_duplicate_detection = 2, 0x2
    header = struct.pack("BBBBI", family, bits, no_duplicate_detection, 0, socket.if_nametoindex(name))
    _request(NEW_ADDRESS, header + _attribute(local, packed))


def add_route(name: str, network: str) -> None:
    """Route a network through an interface."""
    family, packed, bits = _parse(network)
    destination, interface, static, unicast = 1, 4, 4, 1
    header = struct.pack("8BI", family, bits, 0, 0, MAIN_TABLE, static, 0, unicast, 0)
    through = _number(interface, socket.if_nametoindex(name))
    _request(NEW_ROUTE, header + _attribute(destination, packed) + through)


def add_rule(order: int, name: str, network: str, port: int, allow: bool) -> None:
    """Decide whether what arrives on an interface is routed to a network. Port 0 means every port."""
    family, packed, bits = _parse(network)
    destination, arrives_on, priority, protocol, port_range = 1, 3, 6, 22, 24
    table, action = (MAIN_TABLE, LOOK_UP) if allow else (0, PROHIBIT)
    body = struct.pack("8BI", family, bits, 0, 0, table, 0, 0, action, 0) + _number(priority, order)
    body += _attribute(arrives_on, name.encode() + b"\0") + _attribute(destination, packed)
    if port:
        body += _attribute(protocol, bytes([socket.IPPROTO_TCP]))
        body += _attribute(port_range, struct.pack("HH", port, port))
    _request(NEW_RULE, body)


def _link(name: str) -> bytes:
    header = struct.pack("BxHiII", 0, 0, 0, LINK_NO_ARP, LINK_NO_ARP)
    named = _attribute(LINK_NAME, name.encode() + b"\0")
    return header + named + _attribute(LINK_ADDRESS, HARDWARE_ADDRESS) + _number(LINK_MTU, MTU)


def _parse(network: str) -> tuple[int, bytes, int]:
    address, _, bits = network.partition("/")
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    packed = socket.inet_pton(family, address)
    return family, packed, int(bits or 8 * len(packed))


def _attribute(kind: int, value: bytes) -> bytes:
    return struct.pack("HH", 4 + len(value), kind) + value + bytes(-len(value) % 4)


def _number(kind: int, value: int) -> bytes:
    return _attribute(kind, struct.pack("I", value))


def _request(kind: int, body: bytes) -> None:
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, socket.NETLINK_ROUTE) as kernel:
        kernel.send(struct.pack("IHHII", 16 + len(body), kind, REQUEST_WITH_ACK | CREATE, 0, 0) + body)
        if error := -struct.unpack_from("i", kernel.recv(4096), 16)[0]:
            raise OSError(error, os.strerror(error))
