"""What is measured, and in which unit."""

from datetime import datetime, timedelta
from decimal import Decimal

from django.conf import settings

from billing import months

PAUSED, SNAPSHOT, VOLUME = STORAGE = ("paused_gib_month", "snapshot_gib_month", "volume_gib_month")
COMPUTE_KINDS: list[str] = []  # Each kind of workload adds its name.
GIB = 2**30
PLACES = 18
MICROSECOND = timedelta(microseconds=1)


def compute(tier: int, kind: str) -> str:
    return f"tier{tier}.{kind}_s"


def known() -> list[str]:
    return [
        *(compute(tier + 1, kind) for tier in range(len(settings.TIERS)) for kind in COMPUTE_KINDS),
        *STORAGE,
    ]


def unit(meter: str) -> str:
    return "GiB-month" if meter in STORAGE else "second"


def quantity(meter: str, size_bytes: int, start: datetime, end: datetime) -> Decimal:
    """Within one month, for all of which a GiB is exactly one GiB-month. It is never rounded up."""
    used, whole = (end - start) // MICROSECOND, 10**6
    if meter in STORAGE:
        month = months.end_of(start) - months.start_of(start)
        used, whole = used * size_bytes, month // MICROSECOND * GIB
    return Decimal(f"{used * 10**PLACES // whole}e-{PLACES}")
