"""What the embedded stack holds when nothing runs."""

import time
from collections import Counter, defaultdict
from pathlib import Path

from tests.support.api import Environment
from tests.support.stack import Stack
from tests.support.waiting import eventually

IDLE_S = 20


def run(folder: Path) -> None:
    with Stack(folder) as stack:
        # Used once first, so that everything that loads late has loaded.
        demo = Environment(stack.api, stack.api.all("environments")[0])
        stack.request(demo).raise_for_status()
        stack.http.get(f"{stack.origin}/admin/login/").raise_for_status()
        demo.do("suspend")
        eventually(lambda: not demo.pods())
        processes = stack.processes()
        before = {process: sum(process.cpu_times()[:2]) for process in processes}
        time.sleep(IDLE_S)
        sizes: Counter[str] = Counter()
        busy_s: dict[str, float] = defaultdict(float)
        for process in stack.processes():
            name = process.cmdline()[-1] if "python" in process.name() else process.name()
            sizes[name] += process.memory_full_info().pss // 2**10
            busy_s[name] += sum(process.cpu_times()[:2]) - before.get(process, 0)
    for name, size in sizes.most_common():
        print(f"  {name:<16}{size / 2**10:6.0f} MiB{busy_s[name] / IDLE_S:7.1%}")
    print(
        f"  {'all':<16}{sizes.total() / 2**10:6.0f} MiB (PSS), {sum(busy_s.values()) / IDLE_S:.1%} of a core"
    )
