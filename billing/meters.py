"""Meters: the names under which compute and storage are measured and priced, and their units."""

from datetime import datetime, timedelta
from decimal import Decimal

from django.conf import settings

from billing import months

PAUSED, SNAPSHOT, VOLUME = STORAGE = ("paused_gib_month", "snapshot_gib_month", "volume_gib_month")
COMPUTE_KINDS: list[str] = []  # Each kind of workload adds its name.
GIB = 2**30
PLACES = 18
MICROSECOND = timedelta(microseconds=1)


def get_compute_meter(tier: int, kind: str) -> str:
    """Return the name of the meter for running seconds of this kind of workload at this tier."""
    return f"tier{tier}.{kind}_s"


def list_meters() -> list[str]:
    """Return the names of all meters: one for each tier and kind of workload, and those for storage."""
    tiers = range(1, len(settings.TIERS) + 1)
    return [*(get_compute_meter(tier, kind) for tier in tiers for kind in COMPUTE_KINDS), *STORAGE]


def get_unit(meter: str) -> str:
    return "GiB-month" if meter in STORAGE else "second"


def compute_quantity(meter: str, size_bytes: int, start: datetime, end: datetime) -> Decimal:
    """Return the seconds or GiB-months used from `start` to `end`, rounded down. Both lie in one month."""
    used, per_unit = (end - start) // MICROSECOND, 10**6
    if meter in STORAGE:
        month = months.end_of(start) - months.start_of(start)
        used, per_unit = used * size_bytes, month // MICROSECOND * GIB
    return Decimal(f"{used * 10**PLACES // per_unit}e-{PLACES}")
