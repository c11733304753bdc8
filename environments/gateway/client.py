"""A connection from a client. It parses requests, and has them answered one at a time, in order."""

import asyncio
from collections import deque
from typing import Any

import httptools

from environments.gateway import access_log, limits, responses
from environments.gateway.dispatch import Dispatcher
from environments.gateway.exchange import Exchange
from environments.gateway.request import Request
from environments.gateway.state import GatewayState
from kimo.core.errors import Invalid, KimoError


class ClientConnection(asyncio.Protocol):
    """A connection that is in `clients` while open. The `on_*` methods are callbacks of its HTTP parser."""

    transport: asyncio.Transport

    def __init__(self, state: GatewayState, dispatcher: Dispatcher, clients: set["ClientConnection"]) -> None:
        self.state, self.dispatcher, self.clients = state, dispatcher, clients
        self.parser = httptools.HttpRequestParser(self)
        self.exchanges: deque[Exchange] = deque()
        self.url = b""
        self.headers: list[tuple[bytes, bytes]] = []
        self.unparsed_bytes = 0
        """How much has arrived since the parser last completed a head, or passed on part of a body."""
        self.waiting_since = state.now
        """When the wait began for the next request, for the rest of its head, or for the client to close."""
        self.upgrading = self.closing = self.congested = self.reading_paused = self.awaits_turn = False

    @property
    def is_busy(self) -> bool:
        """Whether a request is arriving or unanswered, or a response has yet to be sent in full."""
        is_receiving = self.unparsed_bytes and not (self.closing or self.upgrading)
        return bool(is_receiving or self.exchanges or self.transport.get_write_buffer_size())

    def connection_made(self, transport: Any) -> None:
        self.transport = transport
        self.peer = (transport.get_extra_info("peername") or ["unknown"])[0].encode()
        self.clients.add(self)

    def connection_lost(self, error: Exception | None) -> None:
        self.clients.discard(self)
        self._cancel_exchanges()
        del self.parser  # It refers to this object, and a cycle would wait for the garbage collector.

    def data_received(self, data: bytes) -> None:
        if self.closing:
            return
        if self.exchanges and not self.state.turns.take(tenant := self.exchanges[0].tenant):
            self.awaits_turn = True
            self.state.turns.defer(tenant, self._resume_in_turn)
        if self.upgrading:
            self.exchanges[-1].add_frames(data)
        else:
            if not self.unparsed_bytes:
                self.waiting_since = self.state.now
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
        keep_alive = request.is_1_1 and parser.should_keep_alive() and not self.state.is_stopping
        self.exchanges.append(Exchange(self.state, self, request, keep_alive=keep_alive))
        self.url, self.headers, self.unparsed_bytes = b"", [], 0

    def on_body(self, part: bytes) -> None:
        self.unparsed_bytes = 0
        self.exchanges[-1].add_body(part)

    def on_message_complete(self) -> None:
        self.headers.clear()  # These are trailers, which would be taken for the next request's headers.
        self.unparsed_bytes = 0
        self.exchanges[-1].end_body()

    def advance(self) -> None:
        """Dispatch and flush the oldest exchange, and read no faster than requests can be forwarded."""
        if self.closing:
            return
        must_pause = self.congested
        if self.exchanges:
            exchange = self.exchanges[0]
            if not exchange.dispatched and not self.congested:
                exchange.dispatched = True
                self.dispatcher.dispatch(exchange)
            must_pause = exchange.flush_request() or len(self.exchanges) > 1
        must_pause = must_pause or self.awaits_turn
        if must_pause != self.reading_paused:
            self.reading_paused = must_pause
            if must_pause:
                self.transport.pause_reading()
            else:
                self.transport.resume_reading()

    def finish_exchange(self, exchange: Exchange) -> None:
        """Log the oldest exchange, whose response is complete, and go on to the next or close."""
        self.waiting_since = self.state.now
        if exchange.keep_alive:
            self.exchanges.popleft()
            if self.state.logs_requests:
                access_log.log_exchange(exchange)
            if self.exchanges or self.reading_paused:
                self.advance()
        else:
            self.close()

    def handle_lost_upstream(self, exchange: Exchange, *, reused: bool) -> None:
        """End the exchange's response early if it has begun, and otherwise retry the request or send 502."""
        exchange.upstream = None
        if exchange.response_started:
            exchange.interrupt_response()
        else:
            self.dispatcher.retry_or_fail(exchange, reused=reused)

    def write(self, data: bytes) -> None:
        if not self.transport.is_closing():
            self.transport.write(data)

    def close_with_error(self, error: KimoError) -> None:
        """Close the connection, after sending the error unless another response has begun."""
        if self.exchanges and self.exchanges[0].response_started:
            self.exchanges[0].interrupt_response()
            return
        response = responses.render_error(error)
        if self.exchanges:
            response = self.exchanges[0].adopt_response(response)
        self.write(response.encode(keep_alive=False))
        self.close()

    def close(self) -> None:
        """Cancel all exchanges and half-close. Reading goes on, since a reset could destroy the response."""
        self._cancel_exchanges()
        self.waiting_since = self.state.now
        if not self.transport.is_closing():
            self.transport.write_eof()
            self.transport.resume_reading()

    def enforce_timeouts(self, now: float) -> None:
        """Close the connection if what it waits for has taken too long."""
        waited_s = now - self.waiting_since
        if self.closing:
            if waited_s > (
                limits.BODY_TIMEOUT_S if self.transport.get_write_buffer_size() else limits.LINGER_S
            ):
                self.transport.abort()
        elif self.exchanges:
            self._enforce_exchange_timeouts(self.exchanges[0], now)
        elif self.unparsed_bytes and waited_s > limits.HEAD_TIMEOUT_S:
            message = f"A request's headers must arrive within {limits.HEAD_TIMEOUT_S} s."
            self.close_with_error(limits.RequestTimeout(message))
        elif waited_s > limits.KEEPALIVE_TIMEOUT_S:
            self.close()

    def _resume_in_turn(self) -> None:
        self.awaits_turn = False
        self.advance()

    def _enforce_exchange_timeouts(self, exchange: Exchange, now: float) -> None:
        """Close with 408 if the request's body has stalled, or with 504 if both sides stay silent."""
        if self.reading_paused and not exchange.upstream and exchange.dispatched:
            return  # The dispatcher holds the request, under a timeout of its own.
        idle_s = now - exchange.last_io_at
        awaits_body = not (exchange.body_ended or exchange.response_started or exchange.task)
        if awaits_body and not self.reading_paused and idle_s > limits.BODY_TIMEOUT_S:
            message = f"The request's body stalled for {limits.BODY_TIMEOUT_S} s."
            self.close_with_error(limits.RequestTimeout(message))
        elif idle_s > limits.RESPONSE_TIMEOUT_S:
            self.close_with_error(
                limits.GatewayTimeout(f"The app sent nothing for {limits.RESPONSE_TIMEOUT_S} s.")
            )

    def _parse(self, data: bytes) -> None:
        """Parse the bytes into exchanges, and close with an error if a request is invalid or too large."""
        self.unparsed_bytes += len(data)
        try:
            while data:
                data = self._feed_parser(data)
            if self.unparsed_bytes > limits.MAX_HEAD_BYTES:
                raise limits.HeadTooLarge
        except KimoError as error:
            self.close_with_error(error)

    def _feed_parser(self, data: bytes) -> bytes:
        """Parse the bytes, and return any that must be parsed again. Raises a KimoError for a bad request."""
        try:
            self.parser.feed_data(data)
        except httptools.HttpParserUpgrade as upgrade:
            exchange, remainder = self.exchanges[-1], data[upgrade.args[0] :]
            request = exchange.request
            if not (request.replayable and request.managed.get(b"upgrade", b"").lower() == b"websocket"):
                # An offer such as h2c is declined. The parser has skipped the body, so it starts over.
                self.exchanges.pop()
                self.parser = httptools.HttpRequestParser(self)
                return request.encode_without_upgrade() + remainder
            self.upgrading = request.websocket = True
            exchange.keep_alive = False
            exchange.add_frames(remainder)
        except httptools.HttpParserError as error:
            if isinstance(error.__context__, KimoError):
                raise error.__context__ from None
            raise Invalid(f"This is not valid HTTP: {error}.") from None
        return b""

    def _cancel_exchanges(self) -> None:
        """Mark the connection as closing, and cancel and log each exchange that is left."""
        self.closing = True
        while self.exchanges:
            exchange = self.exchanges.pop()
            exchange.cancel()
            if self.state.logs_requests:
                access_log.log_exchange(exchange)
