"""Compares 10,000 environments and a million changes with a tenth of each, and then measures idle CPU."""

import os
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from importlib import import_module
from multiprocessing import get_context
from pathlib import Path
from typing import Any, NamedTuple

import django
import httpx

from benchmarks import idle
from benchmarks.figures import compare, row
from tests.support.api import Environment
from tests.support.stack import Stack

SMALL, LARGE = 1_000, 10_000
RUNNING = 5
ROUNDS = 25


class Installation(NamedTuple):
    stack: Stack
    running: list[Environment]
    call_in_process: Callable[..., Any]
    """Calls a function of `benchmarks.scale_in_process`, in a process that has this Kimo's settings."""
    session: str


def run(folder: Path) -> None:
    with _installation(folder, LARGE) as large:
        with _installation(folder, SMALL) as small:
            _compare(_measurements(small), _measurements(large))
        for cells in large.call_in_process("unit_costs", large.running[0].id):
            row(*cells)
        for environment in large.running:
            environment.do("suspend")
        large.call_in_process("close_database")
        shares = idle.measure_cpu_shares(large.stack, seconds=20)
        row(f"Idle with {LARGE:,} asleep, of a core", f"{sum(shares.values()):.1%}", target="< 5%")


@contextmanager
def _installation(folder: Path, size: int) -> Iterator[Installation]:
    (home := folder / str(size)).mkdir()
    with (
        Stack(home, KIMO_SWEEP_S="60") as stack,
        get_context("spawn").Pool(1, _set_up_django, [stack.environ]) as process,
    ):

        def call_in_process(*arguments: Any) -> Any:
            return process.apply(_call, arguments)

        demo = Environment(stack.api, stack.api.all("environments")[0])
        running = [stack.environment(template=demo["template"], ttl=3600) for _ in range(RUNNING)]
        demo.delete()
        for environment in running:
            environment.becomes("active", 120)
        call_in_process("fill", running[0].id, size - RUNNING, size * 100)
        yield Installation(stack, running, call_in_process, call_in_process("log_in"))


def _measurements(installation: Installation) -> dict[str, Callable[[], float]]:
    api, first = installation.stack.api, installation.running[0].path

    def page(path: str) -> httpx.Response:
        return installation.stack.http.get(
            f"{installation.stack.origin}/admin/{path}", headers={"Cookie": installation.session}
        )

    requests = {
        "A list": partial(api.get, "environments"),
        "A list by project": partial(api.get, "environments?project=default"),
        "A list by state": partial(api.get, "environments?status=active"),
        "A trace": partial(api.get, f"{first}/trace"),
        "`ensure`": partial(api.post, f"{first}:ensure"),
        "The pods view": partial(api.get, "pods"),
        "The console's list": partial(page, "workspaces/environment/"),
        "The console's pods": partial(page, "pods/"),
        "The console's front page": partial(page, ""),
    }
    tasks = {
        "An idle tick": "idle_tick",
        "A tick that looks at every kind": "full_tick",
        "The sweep": "sweep",
    }
    return {name: partial(_time, request) for name, request in requests.items()} | {
        name: partial(installation.call_in_process, task) for name, task in tasks.items()
    }


def _compare(*sides: dict[str, Callable[[], float]]) -> None:
    for name in sides[0]:
        times = defaultdict(list)
        for _ in range(ROUNDS + 1):
            for number, side in enumerate(sides):
                times[number].append(side[name]())
        # The first round is dropped, because it pays for lazy imports.
        small, large = (each[1:] for each in times.values())
        compare(name, large, "A tenth", small, "≤ 1.5")


def _time(request: Callable[[], httpx.Response]) -> float:
    began = time.perf_counter()
    request().raise_for_status()
    return (time.perf_counter() - began) * 1000


def _set_up_django(environ: dict[str, str]) -> None:
    os.environ |= environ | {"DJANGO_SETTINGS_MODULE": "kimo.settings"}
    django.setup()


def _call(name: str, *arguments: Any) -> Any:
    return getattr(import_module("benchmarks.scale_in_process"), name)(*arguments)
