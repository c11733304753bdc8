"""Measures the memory and CPU that `kimo up` uses when no workload runs."""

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
        # Use Kimo once first, so that all lazy imports have happened.
        demo = Environment(stack.api, stack.api.all("environments")[0])
        stack.request(demo).raise_for_status()
        stack.http.get(f"{stack.origin}/admin/login/").raise_for_status()
        demo.do("suspend")
        shares = measure_cpu_shares(stack, seconds=20)
        sizes: Counter[str] = Counter()
        for process in stack.processes():
            sizes[_name(process)] += process.memory_full_info().pss
    row("Memory (PSS)", f"{sizes.total() / 2**20:.0f} MiB", target="< 700 MiB")
    row("By process", ", ".join(f"{name} {size / 2**20:.0f}" for name, size in sizes.most_common()))
    row("Of a core", f"{sum(shares.values()):.1%}", target="< 5%")
    row("By process", ", ".join(f"{name} {shares[name] * 100:.1f}" for name, _ in sizes.most_common()))


def measure_cpu_shares(stack: Stack, seconds: int) -> dict[str, float]:
    """Wait until the stack is quiet, and return each process's share of a core over `seconds`."""
    eventually(lambda: not stack.api.all("pods", helpers=True), 60)
    time.sleep(SETTLE_S)
    before = _cpu_seconds(stack)
    time.sleep(seconds)
    return {name: (spent - before[name]) / seconds for name, spent in _cpu_seconds(stack).items()}


def _cpu_seconds(stack: Stack) -> dict[str, float]:
    """Return the CPU seconds by process name, including those of children that have exited."""
    spent: dict[str, float] = defaultdict(float)
    for process in stack.processes():
        spent[_name(process)] += sum(process.cpu_times()[:4])
    return spent


def _name(process: psutil.Process) -> str:
    return process.cmdline()[-1] if "python" in process.name() else process.name()
