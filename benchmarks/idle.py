"""What the embedded stack holds and spends when nothing runs."""

import time
from collections import Counter, defaultdict
from pathlib import Path

import psutil

from benchmarks.figures import row
from tests.support.api import Environment
from tests.support.stack import Stack
from tests.support.waiting import eventually

SETTLE_S = 12


def run(folder: Path) -> None:
    with Stack(folder, KIMO_SWEEP_S="60") as stack:
        # Used once first, so that everything that loads late has loaded.
        demo = Environment(stack.api, stack.api.all("environments")[0])
        stack.request(demo).raise_for_status()
        stack.http.get(f"{stack.origin}/admin/login/").raise_for_status()
        demo.do("suspend")
        shares = shares_of_a_core(stack, seconds=20)
        sizes: Counter[str] = Counter()
        for process in stack.processes():
            sizes[_name(process)] += process.memory_full_info().pss
    row("Memory (PSS)", f"{sizes.total() / 2**20:.0f} MiB", target="< 700 MiB")
    row("By process", ", ".join(f"{name} {size / 2**20:.0f}" for name, size in sizes.most_common()))
    row("Of a core", f"{sum(shares.values()):.1%}", target="< 5%")
    row("By process", ", ".join(f"{name} {shares[name] * 100:.1f}" for name, _ in sizes.most_common()))


def shares_of_a_core(stack: Stack, seconds: int) -> dict[str, float]:
    eventually(lambda: not stack.api.all("pods", helpers=True), 60)
    time.sleep(SETTLE_S)
    before = _busy_s(stack)
    time.sleep(seconds)
    return {name: (spent - before[name]) / seconds for name, spent in _busy_s(stack).items()}


def _busy_s(stack: Stack) -> dict[str, float]:
    """With children that have ended, such as PostgreSQL's."""
    spent: dict[str, float] = defaultdict(float)
    for process in stack.processes():
        spent[_name(process)] += sum(process.cpu_times()[:4])
    return spent


def _name(process: psutil.Process) -> str:
    return process.cmdline()[-1] if "python" in process.name() else process.name()
