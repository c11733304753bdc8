"""Times one organization's requests while another floods Kimo with waits, starts or traffic."""

import itertools
import subprocess
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from statistics import quantiles

import httpx

from benchmarks.figures import compare, program, row
from benchmarks.gateway import APP, NGINX, TEMP_PATHS
from tests.support.api import Api
from tests.support.stack import Stack
from tests.support.waiting import eventually, run_concurrently
from tests.support.waits import send_at_once

WAITS, BURSTS, WAIT_S, RUNS = 1500, 10, 5, 50
QUIET_S, PAUSE_S = 3, 0.02
STARTS, CONNECTIONS = 60, 512

Probes = dict[str, Callable[[], object]]
Timings = dict[str, list[float]]


def run(folder: Path) -> None:
    with Stack(folder) as stack:
        noisy = stack.api.with_new_key(organization=stack.api.create("organizations", name="Noisy")["id"])
        _measure_waits(stack, noisy)
        _measure_traffic(stack, noisy)
        _measure_starts(stack, noisy)


def _measure_waits(stack: Stack, noisy: Api) -> None:
    session, busy = stack.session(), noisy.session().becomes("running")
    runs = itertools.cycle([busy.start("sleep 3000").path for _ in range(RUNS)])
    probes: Probes = {"GET": lambda: session["state"], "short run": lambda: session.output("true")}
    quiet: Timings = {name: [] for name in probes}
    loaded: Timings = {name: [] for name in probes}
    statuses: Counter[int] = Counter()
    web, sizes = stack.process("web"), []
    with ProcessPoolExecutor(1, get_context("spawn")) as sender:
        send = partial(sender.submit, send_at_once, stack.port, noisy.key)
        send(["me"]).result()
        for _ in range(BURSTS):
            _probe(probes, quiet, _timer(QUIET_S))
            burst = send([f"{next(runs)}?wait={WAIT_S}" for _ in range(WAITS)])
            _probe(probes, loaded, burst.done)
            statuses += burst.result()
            sizes.append(web.memory_info().rss / 2**20)
        held = send([f"{next(runs)}?wait=25" for _ in range(WAITS)])
        time.sleep(14)
        before = sum(web.cpu_times()[:2])
        time.sleep(10)
        share = (sum(web.cpu_times()[:2]) - before) / 10
        held_count = held.result()[200]
    if statuses.keys() - {200, 429}:
        raise SystemExit(f"Some waits failed: {statuses}")
    for name in probes:
        _compare_p95(f"A {name} during bursts of {WAITS:,} waits", loaded[name], quiet[name], "≤ 3")
    row("Waits answered, and refused", f"{statuses[200]:,} and {statuses[429]:,}")
    row(
        "Web's memory (RSS) after each burst",
        f"{', '.join(f'{each:.0f}' for each in sizes)} MiB",
        target="Levels off",
    )
    row(f"Web's CPU with {held_count:,} waits held", f"{share:.1%} of a core")
    busy.delete()


def _measure_traffic(stack: Stack, noisy: Api) -> None:
    command = f'sed -i "s/PORT/$PORT/" conf && exec {program("nginx")} -p . -c conf -e stderr'
    app = {"command": command, "files": {"conf": NGINX.format(TEMP_PATHS, APP)}}
    own, flooded = (
        stack.environment(app).becomes("active"),
        noisy.environment(app, public=True).becomes("active"),
    )
    probes: Probes = {"page": lambda: stack.request(own).raise_for_status()}
    quiet: Timings = {"page": []}
    loaded: Timings = {"page": []}
    _probe(probes, quiet, _timer(QUIET_S))
    options = ["-t1", f"-c{CONNECTIONS}", "-d6s", f"-HHost: {httpx.URL(flooded.url).host}"]
    with subprocess.Popen(
        [program("wrk"), *options, f"http://127.0.0.1:{stack.port}/"], stdout=subprocess.DEVNULL
    ) as wrk:
        _probe(probes, loaded, lambda: wrk.poll() is not None)
    _compare_p95(f"A page during traffic on {CONNECTIONS} connections", loaded["page"], quiet["page"])


def _measure_starts(stack: Stack, noisy: Api) -> None:
    def start(api: Api, template: str) -> float:
        began = time.perf_counter()
        if (state := api.create("sessions?wait=60", template=template)["state"]) != "running":
            raise SystemExit(f"A session is {state}.")
        return (time.perf_counter() - began) * 1000

    own, theirs = (
        partial(start, api, api.create("templates", name="plain")["id"]) for api in (stack.api, noisy)
    )
    quiet = [own() for _ in range(5)]
    with ThreadPoolExecutor(1) as thread:
        flood, loaded = thread.submit(run_concurrently, *[theirs] * STARTS), []
        eventually(lambda: len(noisy.all("sessions", live=True, limit=100)) >= 10)
        while not flood.done():
            loaded.append(own())
    compare(f"A start during {STARTS} starts", loaded, "in quiet", quiet)
    compare(f"The same, against those {STARTS}", loaded, "theirs", flood.result())


def _timer(seconds: float) -> Callable[[], bool]:
    deadline = time.monotonic() + seconds
    return lambda: time.monotonic() > deadline


def _probe(probes: Probes, timings: Timings, is_over: Callable[[], bool]) -> None:
    """Call the probes in turn until `is_over`, and add each one's milliseconds to its timings."""
    while not is_over():
        for name, probe in probes.items():
            began = time.perf_counter()
            probe()
            timings[name].append((time.perf_counter() - began) * 1000)
            time.sleep(PAUSE_S)


def _compare_p95(what: str, loaded: list[float], quiet: list[float], target: str = "") -> None:
    ours, theirs = (quantiles(each, n=20)[-1] for each in (loaded, quiet))
    figure = f"{ours:.1f} ms (of {len(loaded):,}, at most {max(loaded):,.0f})"
    row(f"{what}, 95th percentile", figure, f"in quiet: {theirs:.1f} ms", f"{ours / theirs:.2f}", target)
