"""Held requests are let through a few at a time. Released together, they overflow an app's listen backlog."""

import asyncio
from weakref import WeakValueDictionary

from environments.gateway.exchange import Exchange
from environments.gateway.targets import Pod

# Python's own servers have a backlog of five.
AT_ONCE = 4
# A slow answer gives up its turn: the app has most likely accepted the connection.
TURN_S = 0.05
LOOK_S = 0.002


class Ramp:
    def __init__(self) -> None:
        self._turns: WeakValueDictionary[Pod, asyncio.Semaphore] = WeakValueDictionary()

    async def wait_for_turn(self, pod: Pod, exchange: Exchange) -> None:
        turns = self._turns.setdefault(pod, asyncio.Semaphore(AT_ONCE))
        await turns.acquire()
        loop = asyncio.get_running_loop()
        deadline = loop.time() + TURN_S

        # By looking, so that the fast path has nothing to report.
        def pass_on_when_answered() -> None:
            if exchange.answering or loop.time() > deadline:
                turns.release()
            else:
                loop.call_later(LOOK_S, pass_on_when_answered)

        pass_on_when_answered()
