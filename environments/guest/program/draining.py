"""Lets a helper pod that is being deleted finish the calls that are under way."""

import os
import signal
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from . import server
from .channel import Channel

MAX_DRAIN_S = 25
# A caller that has just been given the pod's address gets this long to connect.
QUIET_S = 0.25
CLEANUP_S = 1
POLL_S = 0.02


class DrainingCalls:
    """Serves the methods of `calls`. After SIGTERM, it exits as soon as none is running."""

    def __init__(self, calls: object) -> None:
        self._calls, self._channels, self._ended_at = calls, set[Channel](), 0.0
        signal.signal(signal.SIGTERM, lambda *_: server.start_thread(self._drain))

    def __getattr__(self, name: str) -> Callable[..., None]:
        def call(channel: Channel, **arguments: Any) -> None:
            self._channels.add(channel)
            try:
                getattr(self._calls, name)(channel, **arguments)
            finally:
                self._ended_at = time.monotonic()
                self._channels.remove(channel)

        return call

    def _drain(self) -> None:
        """Wait for the calls, and exit. Those that take too long are cut off, and remove their drafts."""
        self._ended_at = time.monotonic()
        self._wait_until_quiet(MAX_DRAIN_S)
        for channel in list(self._channels):
            with suppress(OSError):
                channel.socket.shutdown(socket.SHUT_RDWR)
        self._wait_until_quiet(CLEANUP_S)
        os._exit(0)

    def _wait_until_quiet(self, timeout_s: float) -> None:
        deadline = time.monotonic() + timeout_s
        while (now := time.monotonic()) < deadline and (self._channels or now - self._ended_at < QUIET_S):
            time.sleep(POLL_S)
