"""Retry schedules."""

import random
from dataclasses import dataclass
from datetime import timedelta


@dataclass(frozen=True)
class Backoff:
    """The delays between attempts, in seconds. The last one repeats."""

    delays_s: tuple[float, ...]
    jitter: float = 0
    """The fraction by which a delay may be longer or shorter, at random."""

    @classmethod
    def exponential(cls, first_s: float, longest_s: float) -> "Backoff":
        """Return a schedule whose delay doubles from `first_s` until it reaches `longest_s`."""
        doubled = (first_s * 2**n for n in range(32))
        return cls((*(delay for delay in doubled if delay < longest_s), longest_s))

    def delay(self, retries: int) -> timedelta:
        """Return the delay before the next attempt, given how many retries have been made."""
        seconds = self.delays_s[min(retries, len(self.delays_s) - 1)]
        return timedelta(seconds=seconds * random.uniform(1 - self.jitter, 1 + self.jitter))

    def delay_after(self, elapsed: timedelta) -> timedelta:
        """Return the longest delay that is within `elapsed`, or the first. It needs no count of retries."""
        return self.delay(sum(delay <= elapsed.total_seconds() for delay in self.delays_s[1:]))
