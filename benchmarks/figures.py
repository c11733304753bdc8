"""Prints figures, and lets a benchmark report that it cannot run on this machine."""

import shutil
from collections.abc import Sequence
from statistics import median

from tests.cluster import cluster

Series = Sequence[float]


class Skipped(Exception):
    pass


def row(what: str, figure: str = "", against: str = "", ratio: str = "", target: str = "") -> None:
    """Print a row of the table in docs/development/benchmarks.md. Nothing else goes to standard output."""
    print(f"| {' | '.join((what, figure, against, ratio, target))} |".replace("  ", " "), flush=True)


def compare(what: str, ours: Series, name: str, theirs: Series, target: str = "", unit: str = "ms") -> None:
    ratio = f"{median(ours) / median(theirs):.2f}"
    row(what, spread(ours, unit), f"{name}: {spread(theirs, unit)}", ratio, target)


def spread(values: Series, unit: str = "ms") -> str:
    """Format the median of the values, followed by their range."""
    digits = 0 if median(values) >= 10 and unit != "s" else 1
    middle, least, most = (f"{each:,.{digits}f}" for each in (median(values), min(values), max(values)))
    return f"{middle} {unit} ({least} to {most})"


def program(name: str) -> str:
    """Return the path of a program. Raises Skipped if it is not installed."""
    if found := shutil.which(name) or shutil.which(name, path="/usr/sbin"):
        return found
    raise Skipped(f"It needs {name} on PATH")


def need_cluster() -> None:
    if reason := cluster.unavailable():
        raise Skipped(reason)
