"""Collects in memory the idle timers that traffic has touched, and extends them in batches."""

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

FLUSH_INTERVAL_S = 0.2


class ActivityRecorder:
    def __init__(self) -> None:
        self.pending: set[IdleTimer] = set()
        self._safe_until: dict[IdleTimer, float] = {}
        self._flush_requested = asyncio.Event()
        self._next_flush: asyncio.Future[None] = asyncio.Future()
        self._thread = ThreadPoolExecutor(1, "activity")

    def can_defer(self, timer: IdleTimer, now: float) -> bool:
        """Return whether the timer was extended so recently that it cannot expire before the next batch."""
        return self._safe_until.get(timer, 0) > now

    async def extend_now(self, timer: IdleTimer) -> None:
        """Add the timer to the batch, have that flushed at once, and wait for the flush."""
        self.pending.add(timer)
        self._flush_requested.set()
        await asyncio.shield(self._next_flush)

    async def run(self, invalidate: Callable[[str], None]) -> None:
        """Flush the pending timers every FLUSH_INTERVAL_S, or sooner on request, until cancelled."""
        while True:
            with suppress(TimeoutError):
                async with asyncio.timeout(FLUSH_INTERVAL_S):
                    await self._flush_requested.wait()
            self._flush_requested.clear()
            batch, self.pending = self.pending, set()
            flushed, self._next_flush = self._next_flush, asyncio.Future()
            if batch:
                await self._flush(batch, invalidate)
            flushed.set_result(None)

    async def _flush(self, batch: set[IdleTimer], invalidate: Callable[[str], None]) -> None:
        """Extend the timers, and call `invalidate` with the id of each workload that may be suspended."""
        now = time.monotonic()
        for kind in kinds.registry.values():
            prefix = f"{kind.rows.model.id_prefix}-"
            if timers := [timer for timer in batch if timer.owner_id.startswith(prefix)]:
                try:
                    for owner_id in await in_thread(self._thread, kind.routing.record_activity, timers):
                        invalidate(owner_id)
                except (RedisError, DatabaseUnavailable):
                    # These count as extended: in an outage nothing is suspended, and requests must not wait.
                    self.pending.update(timers)
        self._safe_until = {timer: until for timer, until in self._safe_until.items() if until > now}
        self._safe_until.update({timer: now + min(timer.ttl_s / 2, 10) for timer in batch})
