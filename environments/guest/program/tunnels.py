"""Joins Kimo to any port on which one of the pod's own processes listens.

A pod may share its network with the machine or with its services, so a port alone does not say whose it is.
"""

import socket
import struct
import threading
from collections.abc import Iterator
from contextlib import suppress

from . import trees
from .link import Link
from .wire import Refusal

MAX_TUNNELS = 256
CONNECT_S = 3
# An app that takes no more must not hold a tunnel for good: its visitor's leaving would go unseen.
SEND_TIMEOUT = struct.pack("ll", 60, 0)
LISTENING = b"0A"
LOOPBACK = {"0.0.0.0": "127.0.0.1", "::": "::1"}

_room = threading.BoundedSemaphore(MAX_TUNNELS)


def join(link: Link, port: int, *, whole_pod: bool) -> None:
    if not _room.acquire(blocking=False):
        raise Refusal("busy", f"There can be {MAX_TUNNELS} connections at once.")
    try:
        with _connect(port, whole_pod) as inner:
            link.send({})
            (outer := link.unframed()).settimeout(None)
            (inward := threading.Thread(target=_copy, args=(outer, inner), daemon=True)).start()
            _copy(inner, outer)
            inward.join()
    finally:
        _room.release()


def _connect(port: int, whole_pod: bool) -> socket.socket:
    listeners = dict(_listeners(port))
    ours = trees.open_files(whole_pod=whole_pod) if listeners else set()
    addresses = [LOOPBACK.get(address, address) for name, address in listeners.items() if name in ours]
    if addresses == ["::1"] and len(listeners) == 1:  # Where IPv6 is off, it may still take IPv4.
        addresses.append("127.0.0.1")
    for address in addresses:
        with suppress(OSError), socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET) as trial:
            trial.settimeout(CONNECT_S)
            trial.connect((address, port))
            trial.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            trial.settimeout(None)
            trial.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, SEND_TIMEOUT)
            return trial.dup()
    raise Refusal("not_found", f"Nothing in it listens on port {port}.")


def _listeners(port: int) -> Iterator[tuple[str, str]]:
    """The name that each has as an open file, and its address."""
    for table, family in (("tcp", socket.AF_INET), ("tcp6", socket.AF_INET6)):
        with suppress(OSError), open(f"/proc/net/{table}", "rb") as rows:
            for _, local, _, state, *rest in map(bytes.split, rows):
                if state == LISTENING and local.endswith(b":%04X" % port):
                    words = [int(local[at : at + 8], 16) for at in range(0, len(local) - 5, 8)]
                    address = socket.inet_ntop(family, struct.pack(f"={len(words)}I", *words))
                    yield f"socket:[{rest[5].decode()}]", address


def _copy(source: socket.socket, target: socket.socket) -> None:
    """When either side ends, so does the tunnel: HTTP has no use for half of one."""
    with suppress(OSError):
        while data := source.recv(2**16):
            target.sendall(data)
    with suppress(OSError):
        target.shutdown(socket.SHUT_RDWR)
