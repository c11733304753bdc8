"""Connections to workloads and to the web process. What a workload sends is not trusted."""

import asyncio
import socket
from collections.abc import Hashable
from typing import Any

import httptools

from environments.gateway import limits
from environments.gateway.exchange import LAST_CHUNK, Exchange
from environments.gateway.request import COOKIE_PREFIX, HOP_BY_HOP

Address = tuple[str, int] | str | socket.socket
STRIPPED_HEADERS = HOP_BY_HOP | {b"transfer-encoding"}
INSPECTED_HEADERS = STRIPPED_HEADERS | {b"content-length", b"set-cookie"}
INTERIM_STATUSES = (100, 102, 103)
# Many servers close an idle connection after five seconds, and some after two.
MAX_IDLE_S = 4
MAX_IDLE_S_WITHOUT_REPLAY = 1


class UpstreamConnection(asyncio.Protocol):
    """Relays one response at a time. The `on_*` methods are parser callbacks, which raise to reject it."""

    transport: asyncio.Transport
    exchange: Exchange | None = None
    reused = False
    """Whether it came from the pool and has received nothing since, so the server may have closed it."""
    congested = False
    idle_since = 0.0

    def __init__(self, pool: "UpstreamPool", key: Hashable) -> None:
        self.pool, self.key = pool, key
        self.parser = httptools.HttpResponseParser(self)
        self.output: list[bytes] = []
        self.header_lines: list[bytes] = []
        self.inspected: dict[bytes, bytes] = {}
        self.phrase = b""
        self.unparsed_bytes = 0
        self.response_ended = self.reusable = self.ends_at_eof = self.is_interim = False

    def start_request(self, exchange: Exchange, head: bytes) -> None:
        self.exchange, self.response_ended = exchange, False
        self.write(head)

    def write(self, data: bytes) -> None:
        if not self.transport.is_closing():
            self.transport.write(data)

    def abort(self) -> None:
        """Close the connection at once, without telling its exchange."""
        self.exchange = None
        self.transport.abort()

    def connection_made(self, transport: Any) -> None:
        self.transport = transport

    def connection_lost(self, error: Exception | None) -> None:
        del self.parser  # It refers to this object, and a cycle would wait for the garbage collector.
        if exchange := self.exchange:
            if self.ends_at_eof and error is None:
                exchange.send_to_client(LAST_CHUNK if exchange.chunked_response else b"")
                self._finish(exchange)
            else:
                self._fail(exchange)

    def pause_writing(self) -> None:
        self.congested = True

    def resume_writing(self) -> None:
        self.congested = False
        if self.exchange:
            self.exchange.client.advance()

    def data_received(self, data: bytes) -> None:
        """Parse response bytes and relay them to the client. Unsolicited bytes end the connection."""
        if (exchange := self.exchange) is None:
            return self.abort()
        if exchange.upstream_frames:
            exchange.send_to_client(data)
            return self._count_read(exchange)
        self.unparsed_bytes += len(data)
        self.reused = is_invalid = False
        early_frames = None
        try:
            self.parser.feed_data(data)
        except httptools.HttpParserUpgrade as upgrade:
            early_frames = data[upgrade.args[0] :]
        except httptools.HttpParserError:
            is_invalid, self.reusable = True, False
        if self.output:
            exchange.send_to_client(b"".join(self.output))
            self.output.clear()
        if early_frames is not None:
            exchange.open_websocket(early_frames)
        elif self.response_ended:
            self._finish(exchange)
        elif is_invalid or self.unparsed_bytes > limits.MAX_HEAD_BYTES:
            self._fail(exchange)
        else:
            self._count_read(exchange)
        return None

    def on_message_begin(self) -> None:
        if self.response_ended:
            raise ValueError("A second response would be taken for that of the next request.")
        self.header_lines, self.inspected, self.phrase = [], {}, b""

    def on_status(self, part: bytes) -> None:
        self.phrase += part

    def on_header(self, name: bytes, value: bytes) -> None:
        if (key := name.lower()) in INSPECTED_HEADERS:
            self.inspected[key] = value
            if key in STRIPPED_HEADERS or (key == b"set-cookie" and self._is_forbidden_cookie(value)):
                return
        self.header_lines.append(b"%b: %b\r\n" % (name, value))

    def on_headers_complete(self) -> None:
        """Queue the response's head for the client, and decide whether each connection can be kept."""
        exchange, status, inspected = self.exchange, self.parser.get_status_code(), self.inspected
        assert exchange
        request = exchange.request
        head = b"HTTP/1.1 %d %b\r\n%b" % (status, self.phrase, b"".join(self.header_lines))
        self.unparsed_bytes, self.is_interim = 0, status < 200
        if status == 101:
            if not (request.websocket and self.parser.should_upgrade()):
                raise ValueError("Only an upgrade to a WebSocket that the client asked for is allowed.")
            head += b"Connection: Upgrade\r\nUpgrade: websocket\r\n"
        elif self.is_interim:
            if status not in INTERIM_STATUSES or inspected.keys() & {b"content-length", b"transfer-encoding"}:
                raise ValueError("The client would take an interim response's body for another response.")
            self.output.append(head + b"\r\n" if request.is_1_1 else b"")
            return
        else:
            is_head = self.response_ended = request.method == b"HEAD"  # The parser would wait for a body.
            self.reusable = not (is_head or request.websocket) and self.parser.should_keep_alive()
            if b"content-length" not in inspected and not (is_head or status in (204, 304)):
                head += self._choose_framing(exchange)
            exchange.keep_alive &= exchange.body_ended  # This is the last chance to tell the client.
            if not exchange.keep_alive:
                head += b"Connection: close\r\n"
        exchange.response_started, exchange.status = True, status
        self.output.append(head + b"\r\n")

    def on_body(self, part: bytes) -> None:
        self.unparsed_bytes = 0
        if (exchange := self.exchange) and not self.response_ended:
            self.output.append(b"%x\r\n%b\r\n" % (len(part), part) if exchange.chunked_response else part)

    def on_message_complete(self) -> None:
        if self.exchange and not self.is_interim:
            self.response_ended = True
            if self.exchange.chunked_response:
                self.output.append(LAST_CHUNK)

    def _count_read(self, exchange: Exchange) -> None:
        """Count a read against the tenant's turn. If that is used up, read no more until the next."""
        if not exchange.state.turns.take(exchange.tenant):
            self.transport.pause_reading()
            exchange.state.turns.defer(exchange.tenant, self._resume_in_turn)

    def _resume_in_turn(self) -> None:
        if not (self.transport.is_closing() or (self.exchange and self.exchange.client.congested)):
            self.transport.resume_reading()

    def _choose_framing(self, exchange: Exchange) -> bytes:
        """Decide how to relay a body of unknown length, and return the header line, if any, that says so."""
        coding = self.inspected.get(b"transfer-encoding")
        if coding and coding.strip().lower() != b"chunked":
            raise ValueError("Only the chunked transfer coding can be relayed.")
        self.ends_at_eof = not coding
        exchange.event_stream = any(b"text/event-stream" in line for line in self.header_lines)
        exchange.chunked_response = exchange.request.is_1_1
        return b"Transfer-Encoding: chunked\r\n" if exchange.chunked_response else b""

    def _is_forbidden_cookie(self, value: bytes) -> bool:
        """Return whether this Set-Cookie value comes from a workload and names one of Kimo's cookies."""
        is_from_workload = bool(self.exchange and self.exchange.forwarded_to)
        return is_from_workload and value.lstrip(b"= \t").startswith(COOKIE_PREFIX)

    def _finish(self, exchange: Exchange) -> None:
        """Return the connection to the pool, or close it if it cannot be reused, and finish the exchange."""
        self.exchange = exchange.upstream = None
        if self.reusable and exchange.body_ended and not self.congested:
            if exchange.client.congested:
                self.transport.resume_reading()
            self.reused, self.idle_since = True, exchange.state.now
            self.pool.idle.setdefault(self.key, []).append(self)
        else:
            self.abort()
        exchange.client.finish_exchange(exchange)

    def _fail(self, exchange: Exchange) -> None:
        self.abort()
        exchange.client.handle_lost_upstream(exchange, reused=self.reused)


class UpstreamPool:
    """Idle connections, oldest first. The key is a pod and never just its address, which another may get."""

    def __init__(self) -> None:
        self.idle: dict[Hashable, list[UpstreamConnection]] = {}

    def pop_idle(self, key: Hashable, exchange: Exchange) -> UpstreamConnection | None:
        """Return the key's newest idle connection, if it is recent enough for the exchange's request.

        A request that cannot be sent twice needs a more recent one, which the server is not about to close.
        """
        max_idle_s = MAX_IDLE_S if exchange.request.replayable else MAX_IDLE_S_WITHOUT_REPLAY
        connections = self.idle.get(key)
        while connections and connections[-1].idle_since > exchange.state.now - max_idle_s:
            if not (upstream := connections.pop()).transport.is_closing():
                return upstream
        return None

    async def connect(self, key: Hashable, address: Address) -> UpstreamConnection:
        """Return a new connection to a Unix path, an open socket, or a host and port. Raises OSError."""
        loop, upstream = asyncio.get_running_loop(), UpstreamConnection(self, key)
        async with asyncio.timeout(limits.CONNECT_TIMEOUT_S):
            if isinstance(address, str):
                await loop.create_unix_connection(lambda: upstream, address)
            elif isinstance(address, socket.socket):
                await loop.create_connection(lambda: upstream, sock=address)
            else:
                await loop.create_connection(lambda: upstream, *address)
        if upstream.transport.is_closing():
            raise ConnectionResetError
        return upstream

    def close_expired(self, now: float) -> None:
        for key, connections in list(self.idle.items()):
            while connections and now - connections[0].idle_since > MAX_IDLE_S:
                connections.pop(0).abort()
            if not connections:
                del self.idle[key]
