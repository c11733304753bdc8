"""Tiers: the sizes in which compute comes."""

from typing import NamedTuple

from django.conf import settings

from kimo.core.errors import Invalid


class Tier(NamedTuple):
    cpu: float
    memory_mib: int
    disk_mib: int


def get_tier(number: int) -> Tier:
    """Return the tier with this number, counted from 1. Raises Invalid if there is none."""
    if not 1 <= number <= len(settings.TIERS):
        raise Invalid.field("tier", f"There is no tier {number}. They go from 1 to {len(settings.TIERS)}.")
    return Tier(*settings.TIERS[number - 1])
