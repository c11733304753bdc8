"""In the watcher: waits at the guests for the output and the end of each run that it is asked to."""

import asyncio
import logging
from concurrent.futures import ThreadPoolExecutor

from environments.runs.driver import RunDriver
from kimo.core.db.connections import in_thread
from kimo.core.errors import Unavailable
from kimo.core.scheduling import notifications

# Each run in progress is announced again every few seconds, so a lost message or watcher only delays.
PREFIX = "follow:"
WAIT_S = 20
LINGER_S = 0.05
LEAST_PAUSE_S = 0.02

log = logging.getLogger(__name__)


def ask_to_follow(run_id: str) -> None:
    notifications.publish_change(PREFIX + run_id)


def follow_runs() -> None:
    asyncio.run(Follower().listen())


class Follower:
    def __init__(self) -> None:
        self._threads = ThreadPoolExecutor(2, "runs")
        self._following: dict[str, asyncio.Task[None]] = {}

    async def listen(self) -> None:
        await notifications.listen(self._hear)

    def _hear(self, subject: str) -> None:
        if subject.startswith(PREFIX) and (run_id := subject.removeprefix(PREFIX)) not in self._following:
            self._following[run_id] = asyncio.create_task(self._follow(run_id))

    async def _follow(self, run_id: str) -> None:
        try:
            driver = await in_thread(self._threads, RunDriver.of, run_id, "watcher")
            while driver and driver.has_more:
                if not await in_thread(self._threads, driver.note, await driver.ask(WAIT_S, LINGER_S)):
                    await asyncio.sleep(LEAST_PAUSE_S)  # A hostile guest need not wait as it was asked to.
        except Unavailable as outage:
            log.warning("%s must wait: %s", run_id, outage)
        except Exception:
            log.exception("Following %s failed", run_id)
        finally:
            del self._following[run_id]
