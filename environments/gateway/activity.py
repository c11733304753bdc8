"""Activity is noted in memory, and written to the timers in batches."""

import asyncio
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from redis import RedisError

from environments.workloads import kinds
from environments.workloads.routing import IdleTimer
from kimo.core.db.connections import in_thread
from kimo.core.errors import DatabaseUnavailable

FLUSH_S = 0.2


class Activity:
    def __init__(self, doubt_route: Callable[[str], None]) -> None:
        self.pending: set[IdleTimer] = set()
        self._doubt_route = doubt_route
        self._safe_until: dict[IdleTimer, float] = {}
        self._work = asyncio.Event()
        self._next_flush: asyncio.Future[None] = asyncio.Future()
        self._thread = ThreadPoolExecutor(1, "activity")

    def can_wait(self, timer: IdleTimer, now: float) -> bool:
        """Whether the timer is sure to outlast the next batch."""
        return self._safe_until.get(timer, 0) > now

    async def write_now(self, timer: IdleTimer) -> None:
        self.pending.add(timer)
        self._work.set()
        await asyncio.shield(self._next_flush)

    async def run(self) -> None:
        while True:
            with suppress(TimeoutError):
                async with asyncio.timeout(FLUSH_S):
                    await self._work.wait()
            self._work.clear()
            batch, self.pending = self.pending, set()
            done, self._next_flush = self._next_flush, asyncio.Future()
            if batch:
                await self._flush(batch)
            done.set_result(None)

    async def _flush(self, batch: set[IdleTimer]) -> None:
        now = time.monotonic()
        for kind in kinds.registry.values():
            if theirs := [
                timer for timer in batch if timer.owner_id.startswith(f"{kind.rows.model.id_prefix}-")
            ]:
                try:
                    for owner_id in await in_thread(self._thread, kind.routing.record_activity, theirs):
                        self._doubt_route(owner_id)
                except (RedisError, DatabaseUnavailable):
                    self.pending.update(
                        theirs
                    )  # In an outage nothing is suspended, and requests must not wait.
        self._safe_until = {timer: until for timer, until in self._safe_until.items() if until > now}
        self._safe_until.update({timer: now + min(timer.ttl_s / 2, 10) for timer in batch})
