"""The part of the watcher that long-polls guests for the output and the end of runs."""

import asyncio
import logging

from environments.runs.driver import RunDriver
from kimo.core.db.connections import in_thread
from kimo.core.errors import Unavailable
from kimo.core.scheduling import notifications
from kimo.core.scheduling.fairness import FairExecutor, current_tenant, working_for

# The request is repeated every few seconds while a run lasts, so a lost message or watcher only delays it.
PREFIX = "follow:"
WAIT_S = 20
LINGER_S = 0.05
MIN_PAUSE_S = 0.02

log = logging.getLogger(__name__)


def request_following(run_id: str) -> None:
    """Ask the watcher, through Redis, to drive the run until it ends."""
    notifications.publish_change(f"{PREFIX}{run_id} {current_tenant.get()}")


def follow_runs() -> None:
    """Listen for requests to follow runs, and drive those runs on one event loop, for ever."""
    asyncio.run(notifications.listen(RunFollower().on_message))


class RunFollower:
    def __init__(self) -> None:
        self._threads = FairExecutor(2, "runs")
        self._tasks: dict[str, asyncio.Task[None]] = {}

    def on_message(self, subject: str) -> None:
        """Start a task for the run that a follow request names, unless it has one. Ignore other messages."""
        run_id, _, tenant = subject.removeprefix(PREFIX).partition(" ")
        if subject.startswith(PREFIX) and run_id not in self._tasks:
            with working_for(tenant):
                self._tasks[run_id] = asyncio.create_task(self._follow(run_id))

    async def _follow(self, run_id: str) -> None:
        """Poll the run's guest and record its replies until there is no more to do. Errors are logged."""
        try:
            driver = await in_thread(self._threads, RunDriver.load, run_id, "watcher")
            while driver and driver.needs_polling:
                result = await driver.poll_guest(WAIT_S, LINGER_S)
                if not await in_thread(self._threads, driver.record_result, result):
                    await asyncio.sleep(MIN_PAUSE_S)  # A hostile guest could otherwise cause a busy loop.
        except Unavailable as error:
            log.warning("%s must wait: %s", run_id, error)
        except Exception:
            log.exception("Following %s failed", run_id)
        finally:
            del self._tasks[run_id]
