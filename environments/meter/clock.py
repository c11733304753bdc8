"""A node's date is never used. The meter counts from its boot, and learns from Kimo when that was."""

from pathlib import Path

import psutil
from msgspec import Struct

# How much faster than the other one of two clocks may run. Quartz stays well within it.
DRIFT = 1e-4
# Two of Kimo's own machines may differ by this much. Then either may be right.
DISAGREEMENT_S = 1


class Offset(Struct, frozen=True):
    """At the node's time `at`, Kimo's clock was ahead by no less than `least` and no more than `most`."""

    at: float
    least: float
    most: float

    def earliest(self, moment: float) -> float:
        return moment + self.least - DRIFT * abs(moment - self.at)

    def latest(self, moment: float) -> float:
        return moment + self.most + DRIFT * abs(moment - self.at)

    def narrowed(self, by: "Offset") -> "Offset | None":
        """None if they are far apart: a clock has been set, or the machine has slept."""
        least = max(by.least, self.earliest(by.at) - by.at)
        most = min(by.most, self.latest(by.at) - by.at)
        return Offset(by.at, min(least, most), max(least, most)) if least <= most + DISAGREEMENT_S else None


def boot_id() -> str:
    try:
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    except OSError:
        return str(psutil.boot_time())
