"""Converts between a meter's monotonic time and another clock: Kimo's, or the date of a kubelet's node."""

from pathlib import Path

import psutil
from msgspec import Struct

# The largest relative difference in speed between two clocks. Quartz stays well within it.
MAX_DRIFT = 1e-4
# The clocks of two of Kimo's own machines may differ by this much, and either may be right.
MAX_SKEW_S = 1


class ClockOffset(Struct, frozen=True):
    """At the meter's time `at`, the other clock was ahead by no less than `least` and no more than `most`."""

    at: float
    least: float
    most: float

    def earliest(self, node_time: float) -> float:
        """Return the earliest time that the other clock can have shown at this time of the meter."""
        return node_time + self.least - MAX_DRIFT * abs(node_time - self.at)

    def latest(self, node_time: float) -> float:
        """Return the latest time that the other clock can have shown at this time of the meter."""
        return node_time + self.most + MAX_DRIFT * abs(node_time - self.at)

    def earliest_node_time(self, shown: float) -> float:
        """Return the earliest time of the meter at which the other clock can have shown this time."""
        estimate = shown - self.most
        return estimate - MAX_DRIFT * abs(estimate - self.at)

    def intersect(self, other: "ClockOffset", skew_s: float = MAX_SKEW_S) -> "ClockOffset | None":
        """Return the bounds that fit both offsets, or None if a clock was set or the machine slept."""
        least = max(other.least, self.earliest(other.at) - other.at)
        most = min(other.most, self.latest(other.at) - other.at)
        if least > most + skew_s:
            return None
        return ClockOffset(other.at, min(least, most), max(least, most))


def read_boot_id() -> str:
    """Return a value that changes when the machine reboots, and so when its monotonic clock restarts."""
    try:
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    except OSError:
        return str(psutil.boot_time())
