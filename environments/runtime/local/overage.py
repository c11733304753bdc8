"""Limits how much a folder that is past its limit can grow by being started again and again."""

import time
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

PERIOD_S = 3600
MAX_GROWTH_BYTES = 2**30
OVERAGE_ERROR = (
    f"Its files were past their limit, and have grown by another {MAX_GROWTH_BYTES // 2**30} GiB. "
    f"Wait up to {PERIOD_S // 60} minutes, then start it again to clean them up"
)


@dataclass
class OveragePeriod:
    began: float
    first_bytes: int
    latest_bytes: int


class OverageTracker:
    """Remembers how much each folder has grown in the hour since it passed its limit.

    A pod writes for a moment before it is measured, so each start could add to such a folder.
    """

    def __init__(self) -> None:
        self._periods: dict[Path, OveragePeriod] = {}

    def record(self, folder: Path, size_bytes: int, *, is_over: bool) -> None:
        """Record a folder's measured size if that is past its limit, and otherwise forget the folder."""
        if is_over:
            self._forget_old_periods()
            period = self._periods.setdefault(folder, OveragePeriod(time.time(), size_bytes, size_bytes))
            period.latest_bytes = size_bytes
        else:
            self._periods.pop(folder, None)

    def blocking_error(self, folders: Iterable[Path]) -> str:
        """Return why a pod that writes to these folders may not start now, or "" if it may."""
        self._forget_old_periods()
        periods = filter(None, map(self._periods.get, folders))
        has_grown = any(each.latest_bytes - each.first_bytes > MAX_GROWTH_BYTES for each in periods)
        return OVERAGE_ERROR if has_grown else ""

    def _forget_old_periods(self) -> None:
        oldest = time.time() - PERIOD_S
        self._periods = {folder: each for folder, each in self._periods.items() if each.began > oldest}
