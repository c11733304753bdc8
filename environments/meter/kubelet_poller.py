"""Works out from a kubelet's stale answers until when each command has surely run.

A charge is never taken back, so a command that looks alive counts only until a time that its recorded end
cannot precede. The seconds after that follow with a later poll, or with the recorded end itself.
"""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass

from environments.meter.clock import ClockOffset
from environments.runtime.kubernetes.kubelet import MAX_CACHE_AGE_S, CommandListing
from environments.runtime.pod import RunningCommand

POLL_S = 0.5
# A deleted pod shows its end only for a moment before it is gone.
FAST_POLL_S = 0.1
# Kubernetes rounds an end down to a whole second, and so does the Date header.
ROUNDING_S = 1
LAG_S = MAX_CACHE_AGE_S + ROUNDING_S


@dataclass
class TrackedCommand:
    """What is known of a command that the kubelet lists as started. Times are the meter's."""

    chargeable_until: float = -math.inf
    """The last poll at which its pod was not being deleted. The grace period is not charged."""
    ran_until: float = -math.inf
    has_vanished: bool = False
    """Whether the container runtime has stopped listing it. A container that it lists later is another."""


class KubeletPoller:
    """Polls one kubelet for a meter, whose `clock` it must share."""

    def __init__(
        self, list_commands: Callable[[], CommandListing], clock: Callable[[], float] = time.monotonic
    ) -> None:
        self._list_commands, self._clock = list_commands, clock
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
        listing = self._list_commands()
        self._follow_date(listing.date, before, self._clock())
        for command in listing.started:
            self._tracked.setdefault(command, TrackedCommand())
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
            tracked.ran_until = polled_at - LAG_S
        elif finished_at := listing.finished_at.get(command.process):
            # If the date was set while the command may have ended, its end could be by either setting.
            if self._date_offset and self._date_steady_since <= tracked.ran_until:
                tracked.ran_until = self._date_offset.earliest_node_time(finished_at)
        elif tracked.ran_until > -math.inf:
            tracked.has_vanished = True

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
