"""Works out from a kubelet's stale answers until when each command has surely run.

A charge is never taken back, so a command that looks alive counts only until a time that its recorded end
cannot precede. The seconds after that follow with a later poll, or with the recorded end itself.

Each poll learns which pods have a running container, but not which container that is. Where that leaves a
doubt, the kubelet's stats settle it. They are slow, so they are read less often, and no poll waits for them.
"""

import logging
import math
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass

from environments.meter.clock import ClockOffset
from environments.runtime.kubernetes.kubelet import MAX_CACHE_AGE_S, CommandListing, ContainerStart, Kubelet
from environments.runtime.pod import RunningCommand
from environments.runtime.workloads import RuntimeUnavailable

POLL_S = 0.5
# A deleted pod shows its end only for a moment before it is gone.
FAST_POLL_S = 0.1
# Kubernetes rounds an end down to a whole second, and so does the Date header.
ROUNDING_S = 1
LAG_S = MAX_CACHE_AGE_S + ROUNDING_S
STATS_INTERVAL_S = 2
# A busy kubelet spends at most this share of its time on the stats that confirm commands.
MAX_STATS_SHARE = 0.25
# The stats have no cache, but a container runtime takes a moment to notice an exit.
STATS_LAG_S = ROUNDING_S + 1
# Without stats, a status is trusted to be no older than this. A kubelet that is cut off from the API server
# refuses the meter sooner, since by default it remembers a permission for five minutes.
MAX_STATUS_AGE_S = 360

log = logging.getLogger(__name__)


@dataclass
class TrackedCommand:
    """What is known of a command that the kubelet lists as started. Times are the meter's."""

    chargeable_until: float = -math.inf
    """The last poll at which its pod was not being deleted. The grace period is not charged."""
    ran_until: float = -math.inf
    has_vanished: bool = False
    """Whether the container runtime has stopped listing it. A container that it lists later is another."""
    confirmed_at: float = -math.inf
    """When the last stats that had its container were requested."""
    created_at: float | None = None
    """The node's date at which its container was created, according to the first stats that had it."""
    is_refuted: bool = False
    """Whether the latest stats show that its container has ended, whatever its status says."""

    def note_stats(self, start: ContainerStart, created_at: float | None, asked_at: float) -> None:
        """Take in stats by which the pod runs a container that was created at that date, or runs none."""
        # The second comparison tells a later container even if the node's date has been set back.
        is_same = (
            created_at is not None
            and created_at <= start.started_at
            and self.created_at in (None, created_at)
        )
        if is_same:
            self.confirmed_at, self.created_at = asked_at, created_at
        self.is_refuted = not is_same and (created_at is None or start.has_exact_stats)

    def get_confirmed_until(self, polled_at: float) -> float:
        """Return until when the command has run, if a poll at that time has left a doubt about it."""
        by_status = -math.inf if self.is_refuted else polled_at - MAX_STATUS_AGE_S
        return max(self.confirmed_at - STATS_LAG_S, by_status)


def _start_thread(task: Callable[[], None]) -> None:
    threading.Thread(target=task, name="meter-stats", daemon=True).start()


class KubeletPoller:
    """Polls one kubelet for a meter, whose `clock` it must share."""

    def __init__(
        self,
        kubelet: Kubelet,
        clock: Callable[[], float] = time.monotonic,
        run_in_background: Callable[[Callable[[], None]], None] = _start_thread,
    ) -> None:
        self._kubelet, self._clock, self._run_in_background = kubelet, clock, run_in_background
        self._stats_due_at, self._are_stats_readable = -math.inf, True
        self._tracked: dict[RunningCommand, TrackedCommand] = {}
        self._awaits_end = False
        self._date_offset: ClockOffset | None = None
        self._date_steady_since = math.inf

    def get_poll_s(self) -> float:
        """Return how long to wait before the next poll, which is less just after a pod's deletion."""
        return FAST_POLL_S if self._awaits_end else POLL_S

    def list_running(self) -> dict[RunningCommand, float]:
        """Return until when each started command has surely run. Raises RuntimeUnavailable.

        A command that has just ended is listed one last time. One that is not confirmed yet has -inf.
        """
        before = self._clock()
        listing = self._kubelet.list_commands()
        self._follow_date(listing.date, before, self._clock())
        for command in listing.started:
            self._tracked.setdefault(command, TrackedCommand())
        if listing.doubtful and before >= self._stats_due_at:
            doubts = [(self._tracked[command], start) for command, start in listing.doubtful.items()]
            self._stats_due_at = math.inf  # One request at a time.
            self._run_in_background(lambda: self._check_stats(doubts))
        for command, tracked in self._tracked.items():
            self._update(command, tracked, listing, before)
        ran_until = {
            command: min(tracked.ran_until, tracked.chargeable_until)
            for command, tracked in self._tracked.items()
        }
        self._tracked = {command: self._tracked[command] for command in listing.started}
        self._awaits_end = any(
            before - self._tracked[command].chargeable_until < LAG_S for command in listing.terminating
        )
        return ran_until

    def _update(
        self, command: RunningCommand, tracked: TrackedCommand, listing: CommandListing, polled_at: float
    ) -> None:
        """Add what one poll says of the command to what is known of it."""
        if command in listing.started and command not in listing.terminating:
            tracked.chargeable_until = polled_at
        if command in listing.alive and not tracked.has_vanished:
            limit = tracked.get_confirmed_until(polled_at) if command in listing.doubtful else math.inf
            tracked.ran_until = max(tracked.ran_until, min(polled_at - LAG_S, limit))
        elif finished_at := listing.finished_at.get(command.process):
            # If the date was set while the command may have ended, its end could be by either setting.
            if self._date_offset and self._date_steady_since <= tracked.ran_until:
                tracked.ran_until = self._date_offset.earliest_node_time(finished_at)
        elif tracked.ran_until > -math.inf:
            tracked.has_vanished = True

    def _check_stats(self, doubts: list[tuple[TrackedCommand, ContainerStart]]) -> None:
        """Confirm or refute these commands with the kubelet's stats, and set when to read those next."""
        asked_at = self._clock()
        try:
            creation_times = self._kubelet.list_creation_times()
        except RuntimeUnavailable as error:
            if self._are_stats_readable:
                log.warning("A kubelet's stats cannot be read, so some charges will be late: %s", error)
            self._are_stats_readable = False
        else:
            self._are_stats_readable = True
            for tracked, start in doubts:
                tracked.note_stats(start, creation_times.get(start.pod_uid), asked_at)
        finally:
            took_s = self._clock() - asked_at
            self._stats_due_at = asked_at + max(STATS_INTERVAL_S, took_s / MAX_STATS_SHARE)

    def _follow_date(self, date: float | None, before: float, after: float) -> None:
        """Refine how far the node's date is ahead of the meter's clock, and notice when the date is set."""
        if date is None:
            self._date_offset = None
            return
        measured = ClockOffset(after, date - after, date + ROUNDING_S - before)
        combined = self._date_offset.intersect(measured, skew_s=0) if self._date_offset else None
        self._date_offset = combined or measured
        if combined is None:
            self._date_steady_since = after
