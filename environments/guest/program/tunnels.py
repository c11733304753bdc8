"""Connects Kimo to any port on which one of the pod's own processes listens.

A pod may share its network with the machine or with its services, so the owner of a port must be checked.
"""

import socket
import struct
import threading
from collections.abc import Iterator
from contextlib import suppress

from . import procfs, server
from .channel import Channel
from .wire import CallError

MAX_TUNNELS = 256
CONNECT_TIMEOUT_S = 3
# While a send to an app blocks, a client's disconnect goes unseen, so the tunnel could stay open for ever.
SEND_TIMEOUT = struct.pack("ll", 60, 0)
LISTENING = b"0A"
LOOPBACK = {"0.0.0.0": "127.0.0.1", "::": "::1"}

_tunnel_slots = threading.BoundedSemaphore(MAX_TUNNELS)


def relay(channel: Channel, port: int, *, whole_pod: bool) -> None:
    """Connect to the port, acknowledge the call, and copy raw bytes both ways until either side closes."""
    too_many = CallError("busy", f"There can be {MAX_TUNNELS} connections at once.")
    with server.acquire_or_raise(_tunnel_slots, too_many), _connect(port, whole_pod) as app:
        channel.send({})
        channel.socket.settimeout(None)
        inbound = threading.Thread(target=_copy, args=(channel.socket, app), daemon=True)
        inbound.start()
        _copy(app, channel.socket)
        inbound.join()


def _connect(port: int, whole_pod: bool) -> socket.socket:
    """Return a connection to the port. Raises unless one of the pod's own processes listens on it."""
    listeners = dict(_find_listeners(port))
    own_files = procfs.list_open_files(whole_pod=whole_pod) if listeners else set()
    addresses = [LOOPBACK.get(address, address) for name, address in listeners.items() if name in own_files]
    if addresses == ["::1"] and len(listeners) == 1:  # Where IPv6 is off, it may still take IPv4.
        addresses.append("127.0.0.1")
    for address in addresses:
        family = socket.AF_INET6 if ":" in address else socket.AF_INET
        with suppress(OSError), socket.socket(family) as connection:
            connection.settimeout(CONNECT_TIMEOUT_S)
            connection.connect((address, port))
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            connection.settimeout(None)
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, SEND_TIMEOUT)
            return connection.dup()
    raise CallError("not_found", f"Nothing in the pod listens on port {port}.")


def _find_listeners(port: int) -> Iterator[tuple[str, str]]:
    """Yield the name ("socket:[inode]") and address of each TCP socket that listens on the port."""
    for table, family in (("tcp", socket.AF_INET), ("tcp6", socket.AF_INET6)):
        with suppress(OSError), open(f"/proc/net/{table}", "rb") as rows:
            for _, local, _, state, *rest in map(bytes.split, rows):
                if state == LISTENING and local.endswith(b":%04X" % port):
                    words = [int(local[at : at + 8], 16) for at in range(0, len(local) - 5, 8)]
                    address = socket.inet_ntop(family, struct.pack(f"={len(words)}I", *words))
                    yield f"socket:[{rest[5].decode()}]", address


def _copy(source: socket.socket, target: socket.socket) -> None:
    """Copy bytes until either socket ends, and shut `target` down both ways: HTTP needs no half-close."""
    with suppress(OSError):
        while data := source.recv(2**16):
            target.sendall(data)
    with suppress(OSError):
        target.shutdown(socket.SHUT_RDWR)
