"""A connection from a client: parses its requests, and has them answered one at a time."""

from __future__ import annotations

import asyncio
from collections import deque
from typing import TYPE_CHECKING, Any

import httptools

from environments.gateway import access_log, limits, pages
from environments.gateway.exchange import Exchange
from environments.gateway.request import Request
from kimo.core.errors import Invalid, KimoError

if TYPE_CHECKING:
    from environments.gateway.server import Gateway


class Client(asyncio.Protocol):
    transport: asyncio.Transport

    def __init__(self, gateway: Gateway) -> None:
        self.gateway = gateway
        self.parser = httptools.HttpRequestParser(self)
        self.exchanges: deque[Exchange] = deque()
        self.url = b""
        self.headers: list[tuple[bytes, bytes]] = []
        self.unparsed = 0
        """Bytes since the parser last made progress, which it is holding on to."""
        self.since = gateway.now
        self.upgrading = self.closing = self.congested = self.paused = False

    @property
    def is_busy(self) -> bool:
        is_asking = self.unparsed and not (self.closing or self.upgrading)
        return bool(is_asking or self.exchanges or self.transport.get_write_buffer_size())

    def connection_made(self, transport: Any) -> None:
        self.transport = transport
        self.peer = (transport.get_extra_info("peername") or ["unknown"])[0].encode()
        self.gateway.clients.add(self)

    def connection_lost(self, error: Exception | None) -> None:
        self.gateway.clients.discard(self)
        self._abandon()
        del self.parser  # It points back here, and a cycle would wait for the collector.

    def data_received(self, data: bytes) -> None:
        if self.closing:
            return
        if self.upgrading:
            self.exchanges[-1].send_frames(data)
        else:
            if not self.unparsed:
                self.since = self.gateway.now
            self._parse(data)
        self.advance()

    def pause_writing(self) -> None:
        self.congested = True
        if self.exchanges and (upstream := self.exchanges[0].upstream):
            upstream.transport.pause_reading()

    def resume_writing(self) -> None:
        self.congested = False
        if self.exchanges and (upstream := self.exchanges[0].upstream):
            upstream.transport.resume_reading()
        self.advance()

    def on_url(self, part: bytes) -> None:
        self.url += part

    def on_header(self, name: bytes, value: bytes) -> None:
        self.headers.append((name, value))

    def on_headers_complete(self) -> None:
        parser = self.parser
        request = Request(parser.get_method(), self.url, parser.get_http_version(), self.headers)
        keep_alive = request.is_1_1 and parser.should_keep_alive() and not self.gateway.is_stopping
        self.exchanges.append(Exchange(self, request, keep_alive=keep_alive))
        self.url, self.headers, self.unparsed = b"", [], 0

    def on_body(self, part: bytes) -> None:
        self.unparsed = 0
        self.exchanges[-1].add_body(part)

    def on_message_complete(self) -> None:
        self.headers.clear()  # Trailers, which would otherwise pass for the next request's headers.
        self.unparsed = 0
        self.exchanges[-1].end_body()

    def advance(self) -> None:
        """Start the next exchange if it is time, and read no faster than requests can be passed on."""
        if self.closing:
            return
        pause = self.congested
        if self.exchanges:
            first = self.exchanges[0]
            if not first.dispatched and not self.congested:
                first.dispatched = True
                self.gateway.dispatcher.dispatch(first)
            pause = first.flush() or len(self.exchanges) > 1
        if pause != self.paused:
            self.paused = pause
            self.transport.pause_reading() if pause else self.transport.resume_reading()

    def done_with(self, exchange: Exchange) -> None:
        self.since = self.gateway.now
        if exchange.keep_alive:
            self.exchanges.popleft()
            if self.gateway.logs_requests:
                access_log.write(exchange)
            if self.exchanges or self.paused:
                self.advance()
        else:
            self.close()

    def write(self, data: bytes) -> None:
        if not self.transport.is_closing():
            self.transport.write(data)

    def refuse(self, error: KimoError) -> None:
        """End the connection, saying why unless an answer has begun."""
        if self.exchanges and self.exchanges[0].answering:
            self.exchanges[0].cut()
        else:
            page = pages.refusal(error)
            self.write((self.exchanges[0].stamped(page) if self.exchanges else page).encode(keep_alive=False))
            self.close()

    def close(self) -> None:
        """Send what is left, and go on reading for a moment: a reset could destroy the answer."""
        self._abandon()
        self.since = self.gateway.now
        if not self.transport.is_closing():
            self.transport.write_eof()
            self.transport.resume_reading()

    def abort(self) -> None:
        self._abandon()
        self.transport.abort()

    def enforce_deadlines(self, now: float) -> None:
        waited = now - self.since
        if self.closing:
            if waited > (limits.BODY_S if self.transport.get_write_buffer_size() else limits.LINGER_S):
                self.abort()
        elif self.exchanges:
            self.exchanges[0].enforce_deadlines(now)
        elif self.unparsed and waited > limits.HEAD_S:
            self.refuse(limits.TooSlow(f"A request's headers must arrive within {limits.HEAD_S} s."))
        elif waited > limits.KEEPALIVE_S:
            self.close()

    def _parse(self, data: bytes) -> None:
        self.unparsed += len(data)
        try:
            while data:
                data = self._feed(data)
            if self.unparsed > limits.MAX_HEAD_BYTES:
                raise limits.HeadTooLarge
        except KimoError as refusal:
            self.refuse(refusal)

    def _feed(self, data: bytes) -> bytes:
        """Returns what has to be parsed again."""
        try:
            self.parser.feed_data(data)
        except httptools.HttpParserUpgrade as upgrade:
            exchange, rest = self.exchanges[-1], data[upgrade.args[0] :]
            request = exchange.request
            if not (request.replayable and request.aside.get(b"upgrade", b"").lower() == b"websocket"):
                # An offer such as h2c is declined. The parser has skipped the body, so it starts over.
                self.exchanges.pop()
                self.parser = httptools.HttpRequestParser(self)
                return request.without_upgrade() + rest
            self.upgrading = request.websocket = True
            exchange.keep_alive = False
            exchange.send_frames(rest)
        except httptools.HttpParserError as error:
            if isinstance(error.__context__, KimoError):
                raise error.__context__ from None
            raise Invalid(f"This is not valid HTTP: {error}.") from None
        return b""

    def _abandon(self) -> None:
        self.closing = True
        while self.exchanges:
            (exchange := self.exchanges.pop()).release()
            if self.gateway.logs_requests:
                access_log.write(exchange)
