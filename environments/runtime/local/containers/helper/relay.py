"""Copies bytes between the host and ports inside the pod, and between the pod and its egress filter."""

import select
import socket
import struct
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from environments.runtime.local.containers.helper.cookies import CookieMask

CHUNK_BYTES = 2**18
# A local connection is answered at once, unless the listener's backlog is full.
CONNECT_TIMEOUT_MS = 20
RESET_ON_CLOSE = struct.pack("ii", 1, 0)
CONNECTED = b"+"


class End:
    """One of the two sockets of a relayed connection."""

    peer: "End"
    mask: CookieMask | None = None

    def __init__(self, connection: socket.socket) -> None:
        self.connection, self.unsent, self.is_at_eof, self.events = connection, b"", False, 0
        connection.setblocking(False)
        if connection.family != socket.AF_UNIX:
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)


class Relay:
    """A single-threaded proxy. Threads would count against the pod's limit on processes."""

    def __init__(self, addresses: list[str]) -> None:
        """Create a relay that connects to a port at the first of the pod's `addresses` that accepts."""
        self._addresses, self._epoll = addresses, select.epoll()
        self._handlers: dict[int, Callable[[int], None]] = {}

    def listen(self, listener: socket.socket, port: int) -> None:
        """Relay the listener's connections to a port.

        With port 0 the client first sends a port's number, and is sent CONNECTED if that port accepts.
        """
        self.on_readable(listener, lambda: self._accept(listener, partial(self._open_inward, port)))

    def listen_outward(self, listener: socket.socket, path: str) -> None:
        """Relay the listener's connections to a Unix socket, which is first sent the listener's port."""
        self.on_readable(listener, lambda: self._accept(listener, partial(_open_outward, path)))

    def on_readable(self, source: socket.socket, handle: Callable[[], None]) -> None:
        source.setblocking(False)
        self._handlers[source.fileno()] = lambda _: handle()
        self._epoll.register(source, select.EPOLLIN)

    def run_until_closed(self, descriptor: int, read_message: Callable[[], bool] = lambda: False) -> None:
        """Relay until the other end of that pipe is closed. `read_message` returns False at its end."""
        self._epoll.register(descriptor, select.EPOLLIN)
        while descriptor not in (ready := dict(self._epoll.poll())) or read_message():
            for number, events in ready.items():
                if handler := self._handlers.get(number):
                    handler(events)

    def _accept(self, listener: socket.socket, pair: Callable[[socket.socket], tuple[End, End]]) -> None:
        """Accept a client and `pair` it with a new connection, or reset it if that fails."""
        try:
            client = listener.accept()[0]
        except OSError:  # Most likely there is no descriptor left, until a connection ends.
            time.sleep(0.01)
            return
        try:
            caller, callee = pair(client)
        except OSError:
            _reset(client)
            return
        caller.peer, callee.peer = callee, caller
        for end in (caller, callee):
            self._handlers[end.connection.fileno()] = partial(self._transfer, end)
            self._update_events(end)

    def _open_inward(self, port: int, client: socket.socket) -> tuple[End, End]:
        """Connect to the port inside the pod, and return the client's end and that one. Raises OSError."""
        client.settimeout(1)
        inner = self._connect(port or int.from_bytes(client.recv(2)))
        outer = End(client)
        outer.unsent = b"" if port else CONNECTED
        if client.family != socket.AF_UNIX:
            outer.mask = CookieMask(client.getsockname()[1])
        return outer, inner

    def _connect(self, port: int) -> End:
        """Connect to the port at the first address that does not refuse. Raises ConnectionRefusedError."""
        for address in self._addresses:
            end = End(socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET))
            end.connection.connect_ex((address, port))
            (poller := select.poll()).register(end.connection, select.POLLOUT)
            ready = poller.poll(CONNECT_TIMEOUT_MS)
            if not any(events & (select.POLLERR | select.POLLHUP) for _, events in ready):
                return end
            end.connection.close()
        raise ConnectionRefusedError

    def _transfer(self, end: End, events: int) -> None:
        """Handle a socket's epoll events: read, flush both directions, and close the pair when both end."""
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
            self._update_events(end)
            self._update_events(peer)

    def _receive(self, end: End) -> None:
        """Read one chunk from the socket into its peer's buffer, or pass an end of file on to the peer."""
        with suppress(BlockingIOError):
            chunk = end.connection.recv(CHUNK_BYTES)
            end.peer.unsent = end.mask.apply(chunk) if end.mask else chunk
            if not end.peer.unsent:
                end.is_at_eof = True
                with suppress(OSError):
                    end.peer.connection.shutdown(socket.SHUT_WR)

    def _send(self, end: End) -> None:
        """Write as much of the socket's buffer as it accepts without blocking."""
        try:
            end.unsent = end.unsent[end.connection.send(end.unsent) :] if end.unsent else b""
        except BlockingIOError:
            pass
        except OSError:  # The socket accepts no more, but what it has already sent must still be relayed.
            end.unsent, end.peer.is_at_eof = b"", True

    def _update_events(self, end: End) -> None:
        """Set the socket's epoll events. To bound memory, it is read only if its peer's buffer is empty."""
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


def _open_outward(path: str, client: socket.socket) -> tuple[End, End]:
    """Connect to the Unix socket, and return the client's end and that one. Raises OSError."""
    inner, outer = End(client), End(socket.socket(socket.AF_UNIX))
    if outer.connection.connect_ex(path):
        outer.connection.close()
        raise ConnectionRefusedError
    outer.unsent = client.getsockname()[1].to_bytes(2)
    return inner, outer


def _reset(connection: socket.socket) -> None:
    """Close the connection so that the other side sees an error, and not a clean end."""
    with connection, suppress(OSError):
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, RESET_ON_CLOSE)
