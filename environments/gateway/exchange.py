"""One request and its response, between a client and an upstream."""

import asyncio
from collections.abc import Hashable
from dataclasses import replace
from time import monotonic
from typing import Protocol

from environments.gateway import limits
from environments.gateway.access import Admission
from environments.gateway.frames import GOING_AWAY, FrameTracker
from environments.gateway.request import Request
from environments.gateway.responses import GatewayResponse
from environments.gateway.state import GatewayState
from environments.gateway.targets import RouteTarget
from environments.workloads.routing import IdleTimer

LAST_CHUNK = b"0\r\n\r\n"


class ClientSide(Protocol):
    """What an exchange, and the code that serves it, needs of its ClientConnection."""

    peer: bytes
    congested: bool
    closing: bool

    def write(self, data: bytes) -> None: ...
    def advance(self) -> None: ...
    def finish_exchange(self, exchange: "Exchange") -> None: ...
    def handle_lost_upstream(self, exchange: "Exchange", *, reused: bool) -> None: ...
    def close(self) -> None: ...


class UpstreamSide(Protocol):
    """What an exchange needs of its UpstreamConnection."""

    transport: asyncio.Transport
    congested: bool

    def start_request(self, exchange: "Exchange", head: bytes) -> None: ...
    def write(self, data: bytes) -> None: ...
    def abort(self) -> None: ...


class Exchange:
    upstream: UpstreamSide | None = None
    task: asyncio.Task[None] | None = None
    """The dispatcher's task, while the request is on the slow path."""
    admission: Admission | None = None
    forwarded_to: RouteTarget | None = None
    """The target of the last attempt. Like `admission`, it is None for a request to the web process."""
    timer: IdleTimer | None = None
    """The idle timer that this exchange's traffic extends."""
    client_frames: FrameTracker | None = None
    upstream_frames: FrameTracker | None = None
    """These two follow what each side sends, once a WebSocket is open."""
    superseded_at: float | None = None
    """When the gateway saw that the pod which has the request was replaced or stopped."""
    tenant: Hashable = None
    """Whose turns in the event loop it uses."""
    dispatched = body_ended = response_started = chunked_response = event_stream = False
    unsent = b""
    attempts = 0
    status: int | None = None

    def __init__(
        self, state: GatewayState, client: ClientSide, request: Request, *, keep_alive: bool
    ) -> None:
        self.state, self.client, self.request, self.keep_alive = state, client, request, keep_alive
        self.last_io_at, self.started_at = state.now, monotonic()

    def add_body(self, part: bytes) -> None:
        """Buffer a part of the request's body for the upstream, as a chunk if the request is chunked."""
        self.last_io_at = self.state.now
        self.unsent += b"%x\r\n%b\r\n" % (len(part), part) if self.request.chunked else part

    def end_body(self) -> None:
        self.body_ended = True
        if self.request.chunked:
            self.unsent += LAST_CHUNK

    def add_frames(self, data: bytes) -> None:
        """Buffer the client's WebSocket bytes for the upstream."""
        self.unsent += data

    def attach(self, upstream: UpstreamSide, target: RouteTarget | None) -> None:
        """Begin an attempt: send the request's head to the target's pod, or with no target, to web."""
        self.upstream, self.forwarded_to, self.task = upstream, target, None
        self.attempts += 1
        self.last_io_at = self.state.now
        if self.client.congested:  # An earlier attempt filled the buffer, so pause_writing has been called.
            upstream.transport.pause_reading()
        scope = self.admission.scope if self.admission else None
        user = scope.proven_name if scope else ""
        head = self.request.encode_head(
            self.client.peer,
            self.state.scheme,
            trusted=target is None,
            user=user,
            host_mask=target.host_mask if target else b"",
        )
        upstream.start_request(self, head)

    def flush_request(self) -> bool:
        """Send the buffered bytes to the upstream, if it is ready. Returns whether the client must wait."""
        upstream = self.upstream
        # Before the handshake, an upstream would take early frames for another request.
        if upstream is None or (self.request.websocket and not self.client_frames):
            return len(self.unsent) > limits.MAX_UNSENT_BYTES
        if self.unsent:
            frames = self.client_frames
            self._record_io(is_activity=not frames or frames.scan_for_data(self.unsent))
            upstream.write(self.unsent)
            self.unsent = b""
        return upstream.congested

    def send_to_client(self, data: bytes) -> None:
        """Relay the upstream's bytes. They count as activity, unless they are WebSocket control frames."""
        self._record_io(is_activity=not self.upstream_frames or self.upstream_frames.scan_for_data(data))
        self.client.write(data)

    def open_websocket(self, early_frames: bytes) -> None:
        """Start relaying frames both ways, first those that came with the upstream's 101 response."""
        self.client_frames, self.upstream_frames = FrameTracker(), FrameTracker()
        self.send_to_client(early_frames)
        self.client.advance()

    def respond(self, response: GatewayResponse) -> None:
        """Finish the exchange with a response of the gateway's own. The exchange's task calls this."""
        self.task = None
        self.cancel()
        self.keep_alive &= self.body_ended
        response, head_only = self.adopt_response(response), self.request.method == b"HEAD"
        self.client.write(response.encode(keep_alive=self.keep_alive, head_only=head_only))
        self.client.finish_exchange(self)

    def adopt_response(self, response: GatewayResponse) -> GatewayResponse:
        """Record the response's status for the access log, and return a copy that has the request's id."""
        self.status = response.status
        return replace(response, headers={**response.headers, "X-Request-Id": self.request.id})

    def interrupt_response(self) -> None:
        """Close the client's connection in mid-response. Only a WebSocket or event stream ends cleanly."""
        if self.upstream_frames:
            self.client.write(GOING_AWAY if self.upstream_frames.can_close else b"")
        elif self.event_stream and self.chunked_response:
            self.client.write(LAST_CHUNK)
        self.client.close()

    def cancel(self) -> None:
        """Cancel the exchange's task and abort its upstream connection, if it has them."""
        if self.task:
            self.task.cancel()
        if self.upstream:
            self.upstream.abort()
        self.task = self.upstream = None

    def _record_io(self, *, is_activity: bool) -> None:
        """Restart the exchange's timeouts, and for activity, queue an extension of its idle timer."""
        self.last_io_at = self.state.now
        if is_activity and self.timer:
            self.state.activity.pending.add(self.timer)
