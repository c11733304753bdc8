"""Limits how many requests the web process works on at once, and shares those slots among tenants."""

import asyncio
import time
from dataclasses import dataclass

from kimo.core.errors import Unavailable
from kimo.core.scheduling.fairness import FairQueue

# Requests queue for these. If they queued at the connection pool, its timeout would look like an outage.
SLOTS = 8
SLOTS_PER_TENANT = 6
TIMEOUT_S = 30
# Python runs one thread at a time, so a free slot does not mean a free processor. While other tenants are
# calling, one with a backlog of this many requests therefore starts each only when no other has just started.
BACKLOG = 16
CONTENDED_FOR_S = 5
RECENT_S = 0.1


@dataclass(eq=False)
class Slot:
    tenant: str
    started_at: float


class Slots:
    """Hands out slots in one event loop. A free slot goes to the waiting tenant that has the fewest."""

    def __init__(self) -> None:
        self._queue: FairQueue[asyncio.Future[Slot]] = FairQueue()
        self._taken: set[Slot] = set()
        self._last_starts: dict[str, float] = {}
        """When each tenant that has called of late last got a slot, the earliest first."""
        self._timer: asyncio.TimerHandle | None = None

    async def acquire(self, tenant: str) -> Slot:
        """Wait for the tenant's turn, and return a slot to release. Raises Unavailable after TIMEOUT_S."""
        granted: asyncio.Future[Slot] = asyncio.get_running_loop().create_future()
        self._queue.add(tenant, granted)
        self._grant()
        try:
            async with asyncio.timeout(TIMEOUT_S):
                return await granted
        except BaseException as error:
            if not granted.cancelled():
                self.release(granted.result())
            if isinstance(error, TimeoutError):
                raise Unavailable("Kimo has more requests than it can answer now.") from None
            raise

    def release(self, slot: Slot) -> None:
        self._taken.remove(slot)
        self._queue.finish(slot.tenant)
        self._grant()

    def _grant(self) -> None:
        """Give the free slots to the tenants whose turn it is, and look again soon if any is left."""
        while len(self._taken) < SLOTS and (tenant := self._queue.choose_tenant(self._may_start)) is not None:
            if (granted := self._queue.start(tenant)).cancelled():
                self._queue.finish(tenant)
                continue
            self._taken.add(slot := Slot(tenant, time.monotonic()))
            self._record_start(slot)
            granted.set_result(slot)
        if self._queue.waiting and not self._timer:
            self._timer = asyncio.get_running_loop().call_later(RECENT_S / 2, self._on_timer)

    def _on_timer(self) -> None:
        self._timer = None
        self._grant()

    def _may_start(self, tenant: str) -> bool:
        """Return whether the tenant may have another slot now. A backlog gets one per RECENT_S at least."""
        if self._queue.running[tenant] >= SLOTS_PER_TENANT:
            return False
        if len(self._queue.waiting[tenant]) < BACKLOG or self._last_starts.keys() <= {tenant}:
            return True
        recently = time.monotonic() - RECENT_S
        return self._last_starts.get(tenant, 0) < recently or all(
            slot.started_at < recently for slot in self._taken
        )

    def _record_start(self, slot: Slot) -> None:
        """Note that the tenant is calling, and forget those that have not called for CONTENDED_FOR_S."""
        starts = self._last_starts
        starts.pop(slot.tenant, None)
        starts[slot.tenant] = slot.started_at
        while starts[earliest := next(iter(starts))] < slot.started_at - CONTENDED_FOR_S:
            del starts[earliest]
