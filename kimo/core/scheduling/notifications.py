"""Tells other processes that an object changed. A message may be lost: listeners also re-read."""

import asyncio
import logging
from collections.abc import Callable
from contextlib import suppress

from django.db import transaction
from redis import RedisError

from kimo.core import redis

CHANNEL = "kimo:changes"

log = logging.getLogger(__name__)


def announce(subject: str) -> None:
    """Publish the id once the current transaction has committed."""

    def publish() -> None:
        with suppress(RedisError):
            redis.client().publish(CHANNEL, subject)

    transaction.on_commit(publish)


async def listen(on_change: Callable[[str], None]) -> None:
    """Call back with each announced id, until cancelled."""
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
            log.debug("Not hearing of changes: %s", error)
            await asyncio.sleep(0.5)
