"""Lays out the charts of a workload's CPU, memory and disk, which a template draws as SVG."""

from collections.abc import Callable, Iterator, Sequence
from datetime import datetime, timedelta
from typing import NamedTuple

from django.template.defaultfilters import filesizeformat
from django.utils import timezone

from environments.workloads.resource_usage import CURRENT_FOR, ResourceHistory

WIDTH, HEIGHT = 300, 100
SHORTEST_PERIOD = timedelta(minutes=5)
NEARLY_FULL = 0.9

Point = tuple[datetime, float]


class Chart(NamedTuple):
    title: str
    now: str
    """The present figure, or "" if there is none."""
    peak: str
    limit: str
    is_nearly_full: bool
    minutes: int
    areas: list[str]
    """The SVG points of one polygon for each stretch of time in which there were samples."""


def build_charts(history: ResourceHistory) -> list[Chart]:
    """Return the charts for CPU, memory and disk. The top of each is the tier's limit."""
    return [
        _build("CPU", history, "cpu", lambda cores: f"{round(cores, 3):g} CPU"),
        _build("Memory", history, "memory_bytes", filesizeformat),
        _build("Disk", history, "disk_bytes", filesizeformat),
    ]


def _build(title: str, history: ResourceHistory, figure: str, show: Callable[[float], str]) -> Chart:
    """Return the chart of one figure, from the first sample until now."""
    end, limit = timezone.now(), getattr(history.limits, figure)
    points = [(each.at, value) for each in history.samples if (value := getattr(each, figure)) is not None]
    period = max([SHORTEST_PERIOD, *(end - each.at for each in history.samples[:1])])
    latest = getattr(history.latest, figure, None)

    def place(at: datetime, value: float) -> str:
        x, y = WIDTH * (1 - (end - at) / period), HEIGHT * (1 - min(value / limit, 1) if limit else 1)
        return f"{x:.1f},{y:.1f}"

    outlines = ([(each[0][0], 0), *each, (each[-1][0], 0)] for each in _split_at_gaps(points))
    return Chart(
        title,
        now="" if latest is None else show(latest),
        peak=show(max(value for _, value in points)) if points else "",
        limit=show(limit),
        is_nearly_full=latest is not None and latest >= limit * NEARLY_FULL,
        minutes=round(period.total_seconds() / 60),
        areas=[" ".join(place(*point) for point in outline) for outline in outlines],
    )


def _split_at_gaps(points: Sequence[Point]) -> Iterator[Sequence[Point]]:
    """Yield the stretches of points, so that no line is drawn through a time when nothing ran."""
    start = 0
    for index in range(1, len(points) + 1):
        if index == len(points) or points[index][0] - points[index - 1][0] > CURRENT_FOR:
            yield points[start:index]
            start = index
