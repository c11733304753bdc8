"""Copies bytes between connections that arrive from the machine and ports inside the pod."""

import select
import socket
import struct
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial

CHUNK_BYTES = 2**18
# A local connection is answered at once, unless the listener's backlog is full.
CONNECT_MS = 20
RESET_ON_CLOSE = struct.pack("ii", 1, 0)
CONNECTED = b"+"


class End:
    """One of the two sockets of a relayed connection."""

    peer: "End"

    def __init__(self, connection: socket.socket) -> None:
        self.connection, self.unsent, self.is_at_eof, self.events = connection, b"", False, 0
        connection.setblocking(False)
        if connection.family != socket.AF_UNIX:
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)


class Relay:
    """A single-threaded proxy. Threads would count against the pod's limit on processes."""

    def __init__(self, addresses: list[str]) -> None:
        """A port is tried at each of `addresses` in turn."""
        self._addresses, self._epoll = addresses, select.epoll()
        self._handlers: dict[int, Callable[[int], None]] = {}

    def listen(self, listener: socket.socket, port: int) -> None:
        """Relay the listener's connections to a port.

        With port 0 the client first sends a port's number, and is sent CONNECTED if that port accepts.
        """
        listener.setblocking(False)
        self._handlers[listener.fileno()] = lambda _: self._accept(listener, port)
        self._epoll.register(listener, select.EPOLLIN)

    def run_until_closed(self, descriptor: int) -> None:
        """Relay until the other end of that pipe is closed."""
        self._epoll.register(descriptor, select.EPOLLIN)
        while descriptor not in (ready := dict(self._epoll.poll())):
            for number, events in ready.items():
                if handler := self._handlers.get(number):
                    handler(events)

    def _accept(self, listener: socket.socket, port: int) -> None:
        try:
            client = listener.accept()[0]
        except OSError:  # Most likely there is no descriptor left, until a connection ends.
            time.sleep(0.01)
            return
        try:
            client.settimeout(1)
            inner = self._connect(port or int.from_bytes(client.recv(2)))
            outer = End(client)
            outer.unsent = b"" if port else CONNECTED
        except OSError:
            _reset(client)
            return
        outer.peer, inner.peer = inner, outer
        for end in (outer, inner):
            self._handlers[end.connection.fileno()] = partial(self._transfer, end)
            self._watch(end)

    def _connect(self, port: int) -> End:
        for address in self._addresses:
            end = End(socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET))
            end.connection.connect_ex((address, port))
            (answer := select.poll()).register(end.connection, select.POLLOUT)
            if not any(events & (select.POLLERR | select.POLLHUP) for _, events in answer.poll(CONNECT_MS)):
                return end
            end.connection.close()
        raise ConnectionRefusedError

    def _transfer(self, end: End, events: int) -> None:
        peer = end.peer
        try:
            if events != select.EPOLLOUT and not (end.is_at_eof or peer.unsent):
                self._receive(end)
            for each in (end, peer):
                self._send(each)
        except OSError:
            self._close(end, _reset)
            return
        if end.is_at_eof and peer.is_at_eof and not (end.unsent or peer.unsent):
            self._close(end, socket.socket.close)
        else:
            self._watch(end)
            self._watch(peer)

    def _receive(self, end: End) -> None:
        with suppress(BlockingIOError):
            end.peer.unsent = end.connection.recv(CHUNK_BYTES)
            if not end.peer.unsent:
                end.is_at_eof = True
                with suppress(OSError):
                    end.peer.connection.shutdown(socket.SHUT_WR)

    def _send(self, end: End) -> None:
        try:
            end.unsent = end.unsent[end.connection.send(end.unsent) :] if end.unsent else b""
        except BlockingIOError:
            pass
        except OSError:  # It takes no more, but what it has already answered must still be passed on.
            end.unsent, end.peer.is_at_eof = b"", True

    def _watch(self, end: End) -> None:
        """Read from an end only when its peer has taken the last chunk, so that memory stays bounded."""
        events = select.EPOLLOUT if end.unsent else 0
        events |= 0 if end.is_at_eof or end.peer.unsent else select.EPOLLIN
        if events != end.events:
            if not events:
                self._epoll.unregister(end.connection)
            else:
                (self._epoll.modify if end.events else self._epoll.register)(end.connection, events)
            end.events = events

    def _close(self, end: End, close: Callable[[socket.socket], None]) -> None:
        for each in (end, end.peer):
            del self._handlers[each.connection.fileno()]
            close(each.connection)


def _reset(connection: socket.socket) -> None:
    """Close it so that the other side sees an error, and not a clean end."""
    with connection, suppress(OSError):
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, RESET_ON_CLOSE)
