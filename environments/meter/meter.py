"""What a meter knows. Wherever it is in doubt about a time, it reports the shorter one."""

import logging
import secrets
import threading
import time
from collections.abc import Callable
from itertools import islice

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from environments.meter.clock import Offset
from environments.meter.log import Log
from environments.meter.wire import MOST_SIGHTINGS, Receipt, Report, Sighting
from environments.runtime.pod import Running

# So much of what Kimo has acknowledged is said again, which closes the seams between reports.
OVERLAP_S = 60
# While Kimo is out of reach, the log is written afresh after so many records.
MOST_RECORDS = 100
# From another machine, two looks that are further apart are not joined.
LONGEST_BLINK_S = 5

log = logging.getLogger(__name__)


class Run(Struct, frozen=True):
    """A pod that was seen running at each look from `since` to `until`, by the node's clock."""

    id: str
    pod: Running
    boot: str
    offset: Offset | None
    since: float
    until: float
    has_ended: bool = False

    def sighting(self) -> Sighting:
        assert self.offset
        since, until = self.offset.latest(self.since), self.offset.earliest(self.until)
        return Sighting(self.pod.owner_id, self.pod.generation, since, until)


class Record(Struct, frozen=True):
    """In the log. Of one run, and of the clock, the last word counts."""

    boot: str
    offset: Offset | None
    runs: list[Run]


class Meter:
    """Looking, recording and delivering may each have a thread. A look never waits for the disk."""

    def __init__(
        self,
        node: str,
        wal: Log,
        boot: str,
        clock: Callable[[], float] = time.monotonic,
        *,
        is_on_node: bool = True,
    ) -> None:
        self._is_on_node = is_on_node
        self.node, self._wal, self._boot, self._clock = node, wal, boot, clock
        self._lock, self._writing = threading.Lock(), threading.Lock()
        self._offset, self._runs = self._recover()
        self._logged: dict[str, Run] = {}
        self._records = 0
        self.can_see, self._looked_at = False, 0.0
        self.record(afresh=True)

    @property
    def is_empty(self) -> bool:
        return not self._runs

    @property
    def has_news(self) -> bool:
        """Whether there is an end that Kimo has not acknowledged."""
        with self._lock:
            return any(run.has_ended for run in self._runs.values())

    def look(self, see: Callable[[], set[Running]]) -> None:
        """A process that was there at the last look that worked, and is there now, has run in between.

        From another machine that does not hold, since the node may have stood still meanwhile.
        """
        before = self._clock()
        try:
            pods = see()
        except Exception:
            self.can_see = False
            raise
        after = self._clock()
        with self._lock:
            is_unbroken = self._is_on_node or (self.can_see and before - self._looked_at < LONGEST_BLINK_S)
            self.can_see, self._looked_at = True, before
            going = {run.pod: run for run in self._runs.values() if not run.has_ended}
            same = pods & going.keys() if is_unbroken else set()
            for pod, run in going.items():
                self._runs[run.id] = (
                    replace(run, until=before) if pod in same else replace(run, has_ended=True)
                )
            for pod in pods - same:
                run = Run(secrets.token_hex(8), pod, self._boot, self._offset, since=after, until=after)
                self._runs[run.id] = run

    def record(self, *, afresh: bool = False) -> None:
        with self._writing:
            with self._lock:
                runs, offset = dict(self._runs), self._offset
            news = [run for run in runs.values() if run != self._logged.get(run.id)]
            try:
                if afresh or self._records >= MOST_RECORDS:
                    groups = [[run] for run in runs.values()] or [[]]
                    self._wal.replace(
                        msgspec.json.encode(Record(self._boot, offset, each)) for each in groups
                    )
                    self._records = 0
                elif news:
                    self._wal.append(msgspec.json.encode(Record(self._boot, offset, news)))
                    self._records += 1
            except OSError as error:
                log.warning("The meter's log cannot be written, so a crash would lose usage: %s", error)
            else:
                self._logged = runs

    def deliver(self, send: Callable[[Report], Receipt]) -> None:
        """If `send` raises, all of it is sent again next time."""
        with self._lock:
            runs = list(islice((run for run in self._runs.values() if run.offset), MOST_SIGHTINGS))
        self.record()
        report, before = Report(1, self.node, self.can_see, [run.sighting() for run in runs]), self._clock()
        receipt, after = send(report), self._clock()
        with self._lock:
            for sent in runs:
                run = self._runs.pop(sent.id)  # It goes to the back, so that the next report has the others.
                if not sent.has_ended:
                    self._runs[run.id] = replace(run, since=max(run.since, sent.until - OVERLAP_S))
            self._set_clock(Offset(after, receipt.answered_at - after, receipt.received_at - before))
        self.record(afresh=True)

    def _set_clock(self, heard: Offset) -> None:
        agreed = self._offset.narrowed(heard) if self._offset else heard
        self._offset = agreed or heard
        for run in self._runs.values():
            if run.offset is None or (agreed and not run.has_ended):
                self._runs[run.id] = replace(run, offset=self._offset)
            elif not run.has_ended:  # Its past is in the old time, and its future in the new.
                self._runs[run.id] = replace(run, has_ended=True)

    def _recover(self) -> tuple[Offset | None, dict[str, Run]]:
        """A run from before a reboot has ended. If Kimo had never told the time, it cannot be placed."""
        records = [msgspec.json.decode(record, type=Record) for record in self._wal.read()]
        runs = {run.id: run for record in records for run in record.runs}
        offset = records[-1].offset if records and records[-1].boot == self._boot else None
        return offset, {
            run.id: run if run.boot == self._boot else replace(run, has_ended=True)
            for run in runs.values()
            if run.offset or run.boot == self._boot
        }
