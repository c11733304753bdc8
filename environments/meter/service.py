"""Keeps a meter at work. Neither a slow disk nor a slow Kimo delays a look."""

import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from environments.meter.clock import boot_id
from environments.meter.link import Link
from environments.meter.log import Log
from environments.meter.meter import Meter
from environments.runtime.pod import Running
from kimo.core.errors import Unavailable
from kimo.core.observability import liveness

IDLE_REPORT_S = 15
RETRY_S = 1
# Less than this is a process that restarts, and not worth a line in the log.
LONG_TROUBLE_S = 20

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Setup:
    folder: Path
    link: Link
    interval_s: float


class Service:
    def __init__(
        self,
        setup: Setup,
        node: str,
        see: Callable[[], set[Running]],
        look_s: float,
        *,
        is_on_node: bool = True,
    ) -> None:
        self.meter = Meter(node, Log(setup.folder / f"{node}.log"), boot_id(), is_on_node=is_on_node)
        self._setup, self._see, self._look_s = setup, see, look_s
        self._stopping, self._news, self._report_due = (threading.Event() for _ in range(3))
        self._troubled_since: dict[str, float] = {}
        self._delivered_at = -float("inf")

    def start(self) -> "Service":
        for loop in (self._keep_looking, self._keep_recording, self._keep_delivering):
            threading.Thread(target=loop, daemon=True).start()
        return self

    def close(self) -> None:
        """What has not been delivered waits in the log for the next start."""
        self._stopping.set()
        self._report_due.set()
        self.meter.record()

    def _keep_looking(self) -> None:
        while not self._stopping.is_set():
            liveness.pulse()
            with self._persisting("look"):
                self.meter.look(self._see)
            if self.meter.has_news:
                self._news.set()
            self._stopping.wait(self._look_s)

    def _keep_recording(self) -> None:
        step_s = self._setup.interval_s / 2  # So that a crash loses less than an interval.
        while not self._stopping.is_set():
            self._news.clear()
            self.meter.record()
            pause_s = IDLE_REPORT_S if self.meter.is_empty else self._setup.interval_s
            if self.meter.has_news or time.monotonic() + step_s - self._delivered_at > pause_s:
                self._report_due.set()
            self._news.wait(step_s)

    def _keep_delivering(self) -> None:
        while not self._stopping.is_set() and self._report_due.wait():
            with self._persisting("deliver"):
                self.meter.deliver(self._setup.link.send)
                self._delivered_at = time.monotonic()
            self._report_due.clear()

    @contextmanager
    def _persisting(self, work: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            since = self._troubled_since.setdefault(work, time.monotonic())
            if time.monotonic() - since > LONG_TROUBLE_S:
                self._troubled_since[work] = float("inf")  # It is said once.
                is_bug = not isinstance(error, Unavailable)
                log.warning("The meter of %s cannot %s: %s", self.meter.node, work, error, exc_info=is_bug)
            self._stopping.wait(RETRY_S)
        else:
            self._troubled_since.pop(work, None)
