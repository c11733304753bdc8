"""Releases held requests a few at a time. Released together, they would overflow an app's listen backlog."""

import asyncio
from weakref import WeakValueDictionary

from environments.gateway.exchange import Exchange
from environments.gateway.targets import PodEndpoint

# Python's own servers have a backlog of five.
SLOTS_PER_POD = 4
# After this long the app has most likely accepted the connection, even if it has not answered.
SLOT_TIMEOUT_S = 0.05
POLL_S = 0.002


class ReleaseThrottle:
    def __init__(self) -> None:
        self._slots: WeakValueDictionary[PodEndpoint, asyncio.Semaphore] = WeakValueDictionary()

    async def acquire(self, pod: PodEndpoint, exchange: Exchange) -> None:
        """Wait for one of the pod's slots. It is freed when the response begins, or after SLOT_TIMEOUT_S."""
        slots = self._slots.setdefault(pod, asyncio.Semaphore(SLOTS_PER_POD))
        await slots.acquire()
        loop = asyncio.get_running_loop()
        deadline = loop.time() + SLOT_TIMEOUT_S

        # This polls, because a callback would add work to the fast path.
        def release_when_answered() -> None:
            if exchange.response_started or loop.time() > deadline:
                slots.release()
            else:
                loop.call_later(POLL_S, release_when_answered)

        release_when_answered()
