"""Runs a meter on three threads, so that neither a slow disk nor a slow Kimo delays a poll.

While pods run, a fourth thread samples their CPU, memory and disk.
"""

import logging
import math
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import asdict

from environments.meter.client import MeterClient
from environments.meter.clock import read_boot_id
from environments.meter.meter import ListRunning, Meter
from environments.meter.wal import WriteAheadLog
from environments.meter.wire import MAX_PODS, PodFigures, ResourceReport
from environments.runtime.pod import PodUsage
from kimo.core.errors import Unavailable
from kimo.core.observability import liveness

IDLE_REPORT_INTERVAL_S = 15
SAMPLE_INTERVAL_S = 5
RETRY_S = 1
# A shorter failure is most likely a process that restarts, and is not worth a warning.
WARN_AFTER_S = 20

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class MeterConfig:
    folder: Path
    client: MeterClient
    interval_s: float


class MeterService:
    def __init__(
        self,
        config: MeterConfig,
        node: str,
        list_running: ListRunning,
        get_poll_s: Callable[[], float],
        *,
        sample_usage: Callable[[], list[PodUsage]],
        is_on_node: bool = True,
    ) -> None:
        self.meter = Meter(
            node, WriteAheadLog(config.folder / f"{node}.log"), read_boot_id(), is_on_node=is_on_node
        )
        self._config, self._list_running, self._get_poll_s = config, list_running, get_poll_s
        self._stopping, self._run_ended, self._report_due = (threading.Event() for _ in range(3))
        self._failing_since: dict[str, float] = {}
        self._delivered_at = -math.inf
        self._sample_usage = sample_usage
        self._sampler: threading.Thread | None = None

    def start(self) -> "MeterService":
        for loop in (self._poll_loop, self._log_loop, self._delivery_loop):
            threading.Thread(target=loop, daemon=True).start()
        return self

    def close(self) -> None:
        """Tell the threads to stop, and write the log. What is undelivered stays there for the next start."""
        self._stopping.set()
        self._report_due.set()
        self.meter.write_log()

    def _poll_loop(self) -> None:
        while not self._stopping.is_set():
            liveness.mark_alive()
            with self._tolerate_errors("list its pods"):
                self.meter.poll(self._list_running)
                self._start_sampling_if_needed()
            if self.meter.has_unreported_end:
                self._run_ended.set()
            self._stopping.wait(self._get_poll_s())

    def _start_sampling_if_needed(self) -> None:
        """Start the thread that samples resource usage, unless it runs or the node has no pods."""
        if not (self.meter.is_empty or (self._sampler and self._sampler.is_alive())):
            self._sampler = threading.Thread(target=self._sample_loop, daemon=True)
            self._sampler.start()

    def _sample_loop(self) -> None:
        """Report what the pods use at each interval, and return once the node runs none."""
        while not (self._stopping.is_set() or self.meter.is_empty):
            began = time.monotonic()
            with self._tolerate_errors("report its pods' resource usage"):
                if usages := self._sample_usage()[:MAX_PODS]:
                    figures = [PodFigures(**asdict(each)) for each in usages]
                    self._config.client.send_resources(ResourceReport(1, figures))
            # A slow sample must not take a whole core.
            took_s = time.monotonic() - began
            self._stopping.wait(max(SAMPLE_INTERVAL_S - took_s, took_s))

    def _log_loop(self) -> None:
        """Write the log twice an interval and when a run ends, and ask for a report whenever one is due."""
        step_s = self._config.interval_s / 2  # So that a crash loses less than an interval.
        while not self._stopping.is_set():
            self._run_ended.clear()
            self.meter.write_log()
            report_interval_s = IDLE_REPORT_INTERVAL_S if self.meter.is_empty else self._config.interval_s
            is_due = time.monotonic() + step_s - self._delivered_at > report_interval_s
            if is_due or self.meter.has_unreported_end or self.meter.has_unreported_problem:
                self._report_due.set()
            self._run_ended.wait(step_s)

    def _delivery_loop(self) -> None:
        while not self._stopping.is_set() and self._report_due.wait():
            with self._tolerate_errors("deliver its report"):
                self.meter.deliver(self._config.client.send)
                self._delivered_at = time.monotonic()
            self._report_due.clear()

    @contextmanager
    def _tolerate_errors(self, action: str) -> Iterator[None]:
        """Suppress an error in the block and wait RETRY_S. Warn once if `action` fails for WARN_AFTER_S."""
        try:
            yield
        except Exception as error:
            since = self._failing_since.setdefault(action, time.monotonic())
            if time.monotonic() - since > WARN_AFTER_S:
                self._failing_since[action] = math.inf  # This keeps the warning from repeating.
                is_bug = not isinstance(error, Unavailable)
                log.warning("The meter of %s cannot %s: %s", self.meter.node, action, error, exc_info=is_bug)
            self._stopping.wait(RETRY_S)
        else:
            self._failing_since.pop(action, None)
