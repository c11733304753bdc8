"""Connections to workloads and to the web process. What a workload sends is not trusted."""

from __future__ import annotations

import asyncio
import socket
from collections.abc import Hashable
from typing import TYPE_CHECKING, Any

import httptools

from environments.gateway import limits
from environments.gateway.exchange import LAST_CHUNK
from environments.gateway.request import COOKIE_PREFIX, HOP_BY_HOP

if TYPE_CHECKING:
    from environments.gateway.exchange import Exchange

Address = tuple[str, int] | str | socket.socket
SET_ASIDE = HOP_BY_HOP | {b"transfer-encoding"}
NOTED = SET_ASIDE | {b"content-length", b"set-cookie"}
INTERIM = (100, 102, 103)
# Many servers close an idle connection after five seconds, and some after two.
IDLE_S = 4
IDLE_S_WITHOUT_REPLAY = 1


class Upstream(asyncio.Protocol):
    transport: asyncio.Transport
    exchange: Exchange | None = None
    congested = reused = False
    idle_since = 0.0

    def __init__(self, pools: Pools, key: Hashable) -> None:
        self.pools, self.key = pools, key
        self.parser = httptools.HttpResponseParser(self)
        self.out: list[bytes] = []
        self.lines: list[bytes] = []
        self.noted: dict[bytes, bytes] = {}
        self.phrase = b""
        self.unparsed = 0
        self.done = self.reusable = self.until_close = self.interim = False

    def begin(self, exchange: Exchange, head: bytes) -> None:
        self.exchange, self.done = exchange, False
        self.write(head)

    def write(self, data: bytes) -> None:
        if not self.transport.is_closing():
            self.transport.write(data)

    def discard(self) -> None:
        self.exchange = None
        self.transport.abort()

    def connection_made(self, transport: Any) -> None:
        self.transport = transport

    def connection_lost(self, error: Exception | None) -> None:
        del self.parser
        if exchange := self.exchange:
            if self.until_close and error is None:
                exchange.deliver(LAST_CHUNK if exchange.chunked_answer else b"")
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
        if (exchange := self.exchange) is None:
            return self.discard()
        if exchange.frames:
            return exchange.deliver(data)
        self.unparsed += len(data)
        self.reused = is_broken = False
        early_frames = None
        try:
            self.parser.feed_data(data)
        except httptools.HttpParserUpgrade as upgrade:
            early_frames = data[upgrade.args[0] :]
        except httptools.HttpParserError:
            is_broken, self.reusable = True, False
        if self.out:
            exchange.deliver(b"".join(self.out))
            self.out.clear()
        if early_frames is not None:
            exchange.open_websocket(early_frames)
        elif self.done:
            self._finish(exchange)
        elif is_broken or self.unparsed > limits.MAX_HEAD_BYTES:
            self._fail(exchange)
        return None

    def on_message_begin(self) -> None:
        if self.done:
            raise ValueError("A second answer would reach whoever asks next.")
        self.lines, self.noted, self.phrase = [], {}, b""

    def on_status(self, part: bytes) -> None:
        self.phrase += part

    def on_header(self, name: bytes, value: bytes) -> None:
        if (key := name.lower()) in NOTED:
            self.noted[key] = value
            if key in SET_ASIDE or (key == b"set-cookie" and self._plants_cookie(value)):
                return
        self.lines.append(b"%b: %b\r\n" % (name, value))

    def on_headers_complete(self) -> None:
        exchange, status, noted = self.exchange, self.parser.get_status_code(), self.noted
        assert exchange
        request, head = (
            exchange.request,
            b"HTTP/1.1 %d %b\r\n%b" % (status, self.phrase, b"".join(self.lines)),
        )
        self.unparsed, self.interim = 0, status < 200
        if status == 101:
            if not (request.websocket and self.parser.should_upgrade()):
                raise ValueError("Only a WebSocket that was asked for is let through.")
            head += b"Connection: Upgrade\r\nUpgrade: websocket\r\n"
        elif self.interim:
            if status not in INTERIM or noted.keys() & {b"content-length", b"transfer-encoding"}:
                raise ValueError("The client would take this one's body for another answer.")
            self.out.append(head + b"\r\n" if request.is_1_1 else b"")
            return
        else:
            self.done = request.method == b"HEAD"  # The parser would wait for a body.
            self.reusable = not (self.done or request.websocket) and self.parser.should_keep_alive()
            if b"content-length" not in noted and not (self.done or status in (204, 304)):
                head += self._frame_body(exchange)
            exchange.keep_alive &= exchange.body_ended  # Decided now, while the client can still be told.
            if not exchange.keep_alive:
                head += b"Connection: close\r\n"
        exchange.answering, exchange.status = True, status
        self.out.append(head + b"\r\n")

    def on_body(self, part: bytes) -> None:
        self.unparsed = 0
        if self.exchange and not self.done:
            self.out.append(b"%x\r\n%b\r\n" % (len(part), part) if self.exchange.chunked_answer else part)

    def on_message_complete(self) -> None:
        if self.exchange and not self.interim:
            self.done = True
            if self.exchange.chunked_answer:
                self.out.append(LAST_CHUNK)

    def _frame_body(self, exchange: Exchange) -> bytes:
        coding = self.noted.get(b"transfer-encoding")
        if coding and coding.strip().lower() != b"chunked":
            raise ValueError("Only the chunked coding can be passed on.")
        self.until_close = not coding
        exchange.event_stream = any(b"text/event-stream" in line for line in self.lines)
        exchange.chunked_answer = exchange.request.is_1_1
        return b"Transfer-Encoding: chunked\r\n" if exchange.chunked_answer else b""

    def _plants_cookie(self, value: bytes) -> bool:
        """A workload must not set Kimo's cookies, for itself or for the domain."""
        return bool(self.exchange and self.exchange.sent_to) and value.lstrip(b"= \t").startswith(
            COOKIE_PREFIX
        )

    def _finish(self, exchange: Exchange) -> None:
        self.exchange = exchange.upstream = None
        if self.reusable and exchange.body_ended and not self.congested:
            if exchange.client.congested:
                self.transport.resume_reading()
            self.reused, self.idle_since = True, exchange.gateway.now
            self.pools.idle.setdefault(self.key, []).append(self)
        else:
            self.discard()
        exchange.client.done_with(exchange)

    def _fail(self, exchange: Exchange) -> None:
        self.discard()
        exchange.upstream_lost(reused=self.reused)


class Pools:
    """Idle connections, by the pod that they lead to and never by its address alone."""

    def __init__(self) -> None:
        self.idle: dict[Hashable, list[Upstream]] = {}

    def take(self, key: Hashable, exchange: Exchange) -> Upstream | None:
        """A request that cannot be sent twice does not risk a connection that may be closing."""
        oldest = exchange.gateway.now - (IDLE_S if exchange.request.replayable else IDLE_S_WITHOUT_REPLAY)
        pool = self.idle.get(key)
        while pool and pool[-1].idle_since > oldest:
            if not (upstream := pool.pop()).transport.is_closing():
                return upstream
        return None

    async def connect(self, key: Hashable, address: Address) -> Upstream:
        loop, upstream = asyncio.get_running_loop(), Upstream(self, key)
        async with asyncio.timeout(limits.CONNECT_S):
            if isinstance(address, str):
                await loop.create_unix_connection(lambda: upstream, address)
            elif isinstance(address, socket.socket):
                await loop.create_connection(lambda: upstream, sock=address)
            else:
                await loop.create_connection(lambda: upstream, *address)
        if upstream.transport.is_closing():
            raise ConnectionResetError
        return upstream

    def close_stale(self, now: float) -> None:
        for key, pool in list(self.idle.items()):
            while pool and now - pool[0].idle_since > IDLE_S:
                pool.pop(0).discard()
            if not pool:
                del self.idle[key]
