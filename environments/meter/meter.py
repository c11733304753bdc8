"""Tracks when pods have run. Where a time is uncertain, the meter reports the shorter interval."""

import logging
import re
import secrets
import threading
import time
from collections.abc import Callable, Mapping
from itertools import islice

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from environments.meter.clock import ClockOffset
from environments.meter.wal import WriteAheadLog
from environments.meter.wire import MAX_INTERVALS, MAX_PROBLEM_CHARS, MeterReport, Receipt, RunInterval
from environments.runtime.pod import RunningCommand

# A report repeats this much of the time that Kimo has acknowledged, so that no gap opens between reports.
OVERLAP_S = 60
# While Kimo cannot be reached, the log is compacted after this many appended records.
MAX_APPENDED_RECORDS = 100
# A meter that is not on its node counts the time between two polls only if it is shorter than this.
MAX_POLL_GAP_S = 5

# The commands that run now. Or, from a source that lags, the meter's time until which each surely ran.
ListRunning = Callable[[], set[RunningCommand] | Mapping[RunningCommand, float]]

log = logging.getLogger(__name__)


class ObservedRun(Struct, frozen=True):
    """A pod that was running at each poll from `since` to `until`, by the node's monotonic clock."""

    id: str
    pod: RunningCommand
    boot: str
    offset: ClockOffset | None
    since: float
    until: float
    has_ended: bool = False

    def to_interval(self) -> RunInterval:
        """Return the time, by Kimo's clock, in which the pod surely ran. The run must have an offset."""
        assert self.offset
        since, until = self.offset.latest(self.since), self.offset.earliest(self.until)
        return RunInterval(self.pod.owner_id, self.pod.generation, since, until)


class WalRecord(Struct, frozen=True):
    """A record of the write-ahead log. A later record overrides the offset, and any run that it repeats."""

    boot: str
    offset: ClockOffset | None
    runs: list[ObservedRun]


class Meter:
    """One node's runs. Polling, logging and delivery may each have a thread: a poll never waits for disk."""

    def __init__(
        self,
        node: str,
        wal: WriteAheadLog,
        boot: str,
        clock: Callable[[], float] = time.monotonic,
        *,
        is_on_node: bool = True,
    ) -> None:
        self.node, self._wal, self._boot, self._clock, self._is_on_node = node, wal, boot, clock, is_on_node
        self._lock, self._write_lock = threading.Lock(), threading.Lock()
        self._offset, self._runs = self._recover()
        self._logged: dict[str, ObservedRun] = {}
        self._appended_records = 0
        self._last_poll_worked, self._polled_at = False, 0.0
        self._problem = self._reported_problem = ""
        self.write_log(compact=True)

    @property
    def is_empty(self) -> bool:
        return not self._runs

    @property
    def has_unreported_end(self) -> bool:
        """Whether a run has ended, and Kimo has not acknowledged that."""
        with self._lock:
            return any(run.has_ended for run in self._runs.values())

    @property
    def has_unreported_problem(self) -> bool:
        """Whether polls have begun or ceased to fail since the last report that Kimo acknowledged."""
        return bool(self._problem) != bool(self._reported_problem)

    def poll(self, list_running: ListRunning) -> None:
        """List the running pods, and start, extend or end their runs. Raises what `list_running` raises.

        A process that two successful polls see has run in between. Off the node, that is assumed only for
        polls that are consecutive and close, since the node may have been frozen meanwhile.
        """
        before = self._clock()
        try:
            listed = list_running()
        except Exception as error:
            self._last_poll_worked, self._problem = False, _describe(error)
            raise
        after = self._clock()
        ran_until = listed if isinstance(listed, Mapping) else dict.fromkeys(listed, before)
        pods = set(ran_until)
        with self._lock:
            is_gap_short = self._last_poll_worked and before - self._polled_at < MAX_POLL_GAP_S
            self._last_poll_worked, self._polled_at, self._problem = True, before, ""
            open_runs = {run.pod: run for run in self._runs.values() if not run.has_ended}
            continuing = pods & open_runs.keys() if self._is_on_node or is_gap_short else set()
            for pod, run in open_runs.items():
                if pod in continuing:
                    self._runs[run.id] = replace(run, until=max(run.until, ran_until[pod]))
                else:
                    self._runs[run.id] = replace(run, has_ended=True)
            for pod in pods - continuing:
                run = ObservedRun(
                    secrets.token_hex(8), pod, self._boot, self._offset, since=after, until=after
                )
                self._runs[run.id] = run

    def write_log(self, *, compact: bool = False) -> None:
        """Append the changed runs to the log, or rewrite the whole log. A failure only logs a warning."""
        with self._write_lock:
            with self._lock:
                runs, offset = dict(self._runs), self._offset
            changed_runs = [run for run in runs.values() if run != self._logged.get(run.id)]
            try:
                if compact or self._appended_records >= MAX_APPENDED_RECORDS:
                    # A damaged record then loses one run at most. With no runs, one record keeps the offset.
                    groups = [[run] for run in runs.values()] or [[]]
                    records = (WalRecord(self._boot, offset, group) for group in groups)
                    self._wal.replace(map(msgspec.json.encode, records))
                    self._appended_records = 0
                elif changed_runs:
                    self._wal.append(msgspec.json.encode(WalRecord(self._boot, offset, changed_runs)))
                    self._appended_records += 1
            except OSError as error:
                log.warning("The meter's log cannot be written, so a crash would lose usage: %s", error)
            else:
                self._logged = runs

    def deliver(self, send: Callable[[MeterReport], Receipt]) -> None:
        """Send a report, and forget the time that it covers. If `send` raises, all is kept for the next."""
        with self._lock:
            runs = list(islice((run for run in self._runs.values() if run.offset), MAX_INTERVALS))
        self.write_log()
        intervals = [run.to_interval() for run in runs]
        report = MeterReport(1, self.node, self._last_poll_worked, intervals, self._problem)
        before = self._clock()
        receipt, after = send(report), self._clock()
        with self._lock:
            self._reported_problem = report.problem
            for sent in runs:
                run = self._runs.pop(sent.id)  # It goes to the back, so that the next report has the others.
                if not sent.has_ended:
                    self._runs[run.id] = replace(run, since=max(run.since, sent.until - OVERLAP_S))
            self._update_offset(ClockOffset(after, receipt.answered_at - after, receipt.received_at - before))
        self.write_log(compact=True)

    def _update_offset(self, measured: ClockOffset) -> None:
        """Refine the clock offset with a new measurement, and apply it to the runs. Needs `_lock` held."""
        combined = self._offset.intersect(measured) if self._offset else measured
        self._offset = combined or measured
        for run in self._runs.values():
            if run.offset is None or (combined and not run.has_ended):
                self._runs[run.id] = replace(run, offset=self._offset)
            elif not run.has_ended:  # The clock has jumped, so the next poll starts a new run.
                self._runs[run.id] = replace(run, has_ended=True)

    def _recover(self) -> tuple[ClockOffset | None, dict[str, ObservedRun]]:
        """Return the offset and the runs in the log. A reboot ends runs, and drops those with no offset."""
        records = [msgspec.json.decode(record, type=WalRecord) for record in self._wal.read()]
        runs = {run.id: run for record in records for run in record.runs}
        offset = records[-1].offset if records and records[-1].boot == self._boot else None
        return offset, {
            run.id: run if run.boot == self._boot else replace(run, has_ended=True)
            for run in runs.values()
            if run.offset or run.boot == self._boot
        }


def _describe(error: Exception) -> str:
    """Return the error's message as one line of ASCII that a report can carry. It may quote a peer."""
    return re.sub(r"[^!-~]+", " ", str(error)).strip()[:MAX_PROBLEM_CHARS] or type(error).__name__
