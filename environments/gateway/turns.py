"""Shares the event loop among tenants, so that one's traffic does not delay another's."""

import asyncio
from collections import Counter, deque
from collections.abc import Callable, Hashable

# A step is a request to dispatch, or a read of a body or of WebSocket frames.
STEPS_PER_TURN = 16


class Turns:
    """Allows each tenant STEPS_PER_TURN in one pass of the event loop, and defers the rest until later."""

    def __init__(self) -> None:
        self._used: Counter[Hashable] = Counter()
        self._deferred: dict[Hashable, deque[Callable[[], None]]] = {}

    def take(self, tenant: Hashable) -> bool:
        """Count one step, and return whether the tenant had one left in this pass."""
        if not self._used:
            asyncio.get_running_loop().call_soon(self._begin_pass)
        self._used[tenant] += 1
        return self._used[tenant] <= STEPS_PER_TURN

    def defer(self, tenant: Hashable, step: Callable[[], None]) -> None:
        """Have a step that `take` has refused called in a later pass, in order."""
        self._deferred.setdefault(tenant, deque()).append(step)

    def _begin_pass(self) -> None:
        """Renew every tenant's allowance, and spend it on their deferred steps first."""
        self._used.clear()
        for tenant, steps in list(self._deferred.items()):
            while steps and self.take(tenant):
                steps.popleft()()
            if not steps:
                del self._deferred[tenant]
