"""Tells other processes that an object changed. A message may be lost: listeners also re-read."""

import asyncio
import logging
import math
from collections.abc import AsyncIterator, Callable
from contextlib import suppress

from django.db import transaction
from redis import RedisError

from kimo.core import redis

CHANNEL = "kimo:changes"
POLL_S = 2

log = logging.getLogger(__name__)


def publish_change(subject: str) -> None:
    """Publish the id once the current transaction has committed."""

    def publish() -> None:
        with suppress(RedisError):
            redis.client().publish(CHANNEL, subject)

    transaction.on_commit(publish)


async def listen(on_change: Callable[[str], None]) -> None:
    """Call `on_change` with each published id until cancelled, reconnecting whenever Redis fails."""
    task = asyncio.current_task()
    assert task
    # Before Python 3.12, the Redis client can swallow a cancellation that lands as a write ends.
    while not task.cancelling():
        try:
            async with redis.async_client() as client, client.pubsub() as subscription:
                await subscription.subscribe(CHANNEL)
                while not task.cancelling():
                    message = await subscription.get_message(timeout=30)
                    if message is None:
                        await subscription.ping()  # Finds a connection that died in silence.
                    elif message["type"] == "message":
                        on_change(message["data"])
        except (RedisError, OSError) as error:
            log.debug("Not receiving change notifications: %s", error)
            await asyncio.sleep(0.5)


class ChangeNotifier:
    """Wakes this process's waiting requests when an object changes, with one subscription for all of them."""

    def __init__(self) -> None:
        self.waiters: dict[str, set[asyncio.Event]] = {}
        self._listener: asyncio.Task[None] | None = None
        self._is_closing = False

    async def changes(
        self, subject: str, *, timeout_s: float = math.inf, poll_s: float = POLL_S, at_once: bool = True
    ) -> AsyncIterator[None]:
        """Yield at once, and then after each change of `subject`, or after `poll_s` if none is announced.

        With a timeout, the loop ends when that has passed or when the process shuts down. Without
        `at_once`, the first yield waits too, but for POLL_S at most, as a change may just have been missed.
        """
        self.subscribe()
        changed, clock = asyncio.Event(), asyncio.get_running_loop().time
        deadline = clock() + timeout_s
        self.waiters.setdefault(subject, set()).add(changed)
        wait_s = 0 if at_once else min(poll_s, POLL_S)
        try:
            while True:
                if wait_s > 0:
                    with suppress(TimeoutError):
                        async with asyncio.timeout(wait_s):
                            await changed.wait()
                changed.clear()
                yield
                if clock() >= deadline or (self._is_closing and timeout_s < math.inf):
                    return
                wait_s = min(poll_s, deadline - clock())
        finally:
            self.waiters[subject].discard(changed)
            if not self.waiters[subject]:
                del self.waiters[subject]

    def subscribe(self) -> None:
        """Start listening to Redis in the running event loop, unless that has been done."""
        if self._listener is None or self._listener.done():
            self._listener = asyncio.create_task(listen(self.notify))

    def close(self) -> None:
        """End each wait that has a timeout, so that its request is answered before the process exits."""
        self._is_closing = True
        for subject in self.waiters:
            self.notify(subject)

    def notify(self, subject: str) -> None:
        """Wake this process's requests that wait for the subject."""
        for changed in self.waiters.get(subject, ()):
            changed.set()


notifier = ChangeNotifier()
