"""Memory limits without cgroups: by looking."""

from collections import defaultdict
from contextlib import suppress

import psutil


def over_limit(limits_mib: dict[int, int]) -> list[int]:
    """Of these processes, those whose trees use more than they may."""
    children: dict[int, list[psutil.Process]] = defaultdict(list)
    for process in psutil.process_iter(["ppid"]):
        children[process.info["ppid"]].append(process)
    guilty = []
    for root, limit_mib in limits_mib.items():
        with suppress(psutil.Error):
            tree = [psutil.Process(root)]
            for process in tree:
                tree.extend(children[process.pid])
            # RSS is cheap to read, but counts a shared page once for each process.
            if all(_total(tree, exact=exact) > limit_mib * 2**20 for exact in (False, True)):
                guilty.append(root)
    return guilty


def _total(tree: list[psutil.Process], *, exact: bool) -> int:
    total = 0
    for process in tree:
        with suppress(psutil.Error):
            size = process.memory_info().rss
            with suppress(psutil.AccessDenied, AttributeError):
                size = process.memory_full_info().pss if exact else size
            total += size
    return total
