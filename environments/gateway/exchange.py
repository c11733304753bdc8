"""One request and its answer, between a client and an upstream."""

from __future__ import annotations

import asyncio
from dataclasses import replace
from time import monotonic
from typing import TYPE_CHECKING

from environments.gateway import limits
from environments.gateway.frames import GOING_AWAY, Frames
from environments.gateway.pages import Page
from environments.gateway.request import Request
from environments.workloads.routing import IdleTimer

if TYPE_CHECKING:
    from environments.gateway.access import Admission
    from environments.gateway.client import Client
    from environments.gateway.targets import IdleTimer, Target
    from environments.gateway.upstream import Upstream

LAST_CHUNK = b"0\r\n\r\n"


class Exchange:
    upstream: Upstream | None = None
    task: asyncio.Task[None] | None = None
    admission: Admission | None = None
    """Who was let in, and to what. None for Kimo's own pages."""
    sent_to: Target | None = None
    timer: IdleTimer | None = None
    """The one that this exchange feeds."""
    frames: tuple[Frames, Frames] | None = None
    """From the client and to it, once a WebSocket is open."""
    superseded_at: float | None = None
    dispatched = body_ended = answering = False
    chunked_answer = event_stream = False
    unsent = b""
    attempts = 0
    status: int | None = None

    def __init__(self, client: Client, request: Request, *, keep_alive: bool) -> None:
        self.client, self.gateway, self.request, self.keep_alive = client, client.gateway, request, keep_alive
        self.moved_at, self.began = client.gateway.now, monotonic()

    def add_body(self, part: bytes) -> None:
        self.moved_at = self.gateway.now
        self.unsent += b"%x\r\n%b\r\n" % (len(part), part) if self.request.chunked else part

    def end_body(self) -> None:
        self.body_ended = True
        if self.request.chunked:
            self.unsent += LAST_CHUNK

    def send_frames(self, data: bytes) -> None:
        self.unsent += data

    def attach(self, upstream: Upstream, target: Target | None) -> None:
        self.upstream, self.sent_to, self.task = upstream, target, None
        self.attempts += 1
        self.moved_at = self.gateway.now
        if self.client.congested:  # From an earlier attempt, so it will not be said again.
            upstream.transport.pause_reading()
        upstream.begin(self, self.request.head(self.client.peer, self.gateway.scheme, trusted=target is None))

    def flush(self) -> bool:
        """Pass on what the client has sent, and say whether it must wait before sending more."""
        upstream = self.upstream
        # Before the handshake, an upstream would take early frames for another request.
        if upstream is None or (self.request.websocket and not self.frames):
            return len(self.unsent) > limits.MAX_UNSENT_BYTES
        if self.unsent:
            self._moved(is_activity=not self.frames or self.frames[0].carries_data(self.unsent))
            upstream.write(self.unsent)
            self.unsent = b""
        return upstream.congested

    def deliver(self, data: bytes) -> None:
        self._moved(is_activity=not self.frames or self.frames[1].carries_data(data))
        self.client.write(data)

    def open_websocket(self, early_frames: bytes) -> None:
        self.frames = (Frames(), Frames())
        self.deliver(early_frames)
        self.client.advance()

    def answer(self, page: Page) -> None:
        """Answer in the upstream's place."""
        self.task = None
        self.release()
        self.keep_alive &= self.body_ended
        self.client.write(
            self.stamped(page).encode(keep_alive=self.keep_alive, head_only=self.request.method == b"HEAD")
        )
        self.client.done_with(self)

    def stamped(self, page: Page) -> Page:
        """What the gateway says itself has the request's id. A workload's answer is left as it is."""
        self.status = page.status
        return replace(page, headers={**page.headers, "X-Request-Id": self.request.id})

    def upstream_lost(self, *, reused: bool) -> None:
        self.upstream = None
        if self.answering:
            self.cut()
        else:
            self.gateway.dispatcher.recover(self, reused=reused)

    def cut(self) -> None:
        """End an answer early. A stream ends properly; anything else must not pass for complete."""
        if self.frames:
            self.client.write(GOING_AWAY if self.frames[1].can_close else b"")
        elif self.event_stream and self.chunked_answer:
            self.client.write(LAST_CHUNK)
        self.client.close()

    def release(self) -> None:
        if self.task:
            self.task.cancel()
        if self.upstream:
            self.upstream.discard()
        self.task = self.upstream = None

    def enforce_deadlines(self, now: float) -> None:
        if self.client.paused and not self.upstream and self.dispatched:
            return  # It is being held, which has a deadline of its own.
        silence = now - self.moved_at
        if (
            not (self.body_ended or self.answering or self.client.paused or self.task)
            and silence > limits.BODY_S
        ):
            self.client.refuse(limits.TooSlow(f"The request's body stood still for {limits.BODY_S} s."))
        elif silence > limits.SILENCE_S:
            self.client.refuse(limits.NoAnswer(f"The app said nothing for {limits.SILENCE_S} s."))

    def _moved(self, *, is_activity: bool) -> None:
        self.moved_at = self.gateway.now
        if is_activity and self.timer:
            self.gateway.activity.pending.add(self.timer)
