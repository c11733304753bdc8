"""Converts a node's monotonic time to Kimo's time, which receipts tell. The node's date is never used."""

from pathlib import Path

import psutil
from msgspec import Struct

# The largest relative difference in speed between two clocks. Quartz stays well within it.
MAX_DRIFT = 1e-4
# The clocks of two of Kimo's own machines may differ by this much, and either may be right.
MAX_SKEW_S = 1


class ClockOffset(Struct, frozen=True):
    """At the node's time `at`, Kimo's clock was ahead by no less than `least` and no more than `most`."""

    at: float
    least: float
    most: float

    def earliest(self, node_time: float) -> float:
        """Return the earliest time that Kimo's clock can have shown at this time of the node."""
        return node_time + self.least - MAX_DRIFT * abs(node_time - self.at)

    def latest(self, node_time: float) -> float:
        """Return the latest time that Kimo's clock can have shown at this time of the node."""
        return node_time + self.most + MAX_DRIFT * abs(node_time - self.at)

    def intersect(self, other: "ClockOffset") -> "ClockOffset | None":
        """Return the bounds that fit both offsets, or None if a clock was set or the machine slept."""
        least = max(other.least, self.earliest(other.at) - other.at)
        most = min(other.most, self.latest(other.at) - other.at)
        if least > most + MAX_SKEW_S:
            return None
        return ClockOffset(other.at, min(least, most), max(least, most))


def read_boot_id() -> str:
    """Return a value that changes when the machine reboots, and so when its monotonic clock restarts."""
    try:
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    except OSError:
        return str(psutil.boot_time())
