"""10,000 environments and a million changes, against a tenth of each. Then the larger Kimo is left idle."""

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


class Site(NamedTuple):
    stack: Stack
    running: list[Environment]
    inside: Callable[..., Any]
    """Calls a function of `benchmarks.inside`, in a process that has this Kimo's settings."""
    session: str


def run(folder: Path) -> None:
    with _site(folder, LARGE) as large:
        with _site(folder, SMALL) as small:
            _compare(_work(small), _work(large))
        for cells in large.inside("unit_costs", large.running[0].id):
            row(*cells)
        for environment in large.running:
            environment.do("suspend")
        large.inside("leave")
        shares = idle.shares_of_a_core(large.stack, seconds=20)
        row(f"Idle with {LARGE:,} asleep, of a core", f"{sum(shares.values()):.1%}", target="< 5%")


@contextmanager
def _site(folder: Path, size: int) -> Iterator[Site]:
    (home := folder / str(size)).mkdir()
    with (
        Stack(home, KIMO_SWEEP_S="60") as stack,
        get_context("spawn").Pool(1, _enter, [stack.environ]) as process,
    ):

        def inside(*arguments: Any) -> Any:
            return process.apply(_call, arguments)

        demo = Environment(stack.api, stack.api.all("environments")[0])
        running = [stack.environment(template=demo["template"], ttl=3600) for _ in range(RUNNING)]
        demo.delete()
        for environment in running:
            environment.becomes("active", 120)
        inside("fill", running[0].id, size - RUNNING, size * 100)
        yield Site(stack, running, inside, inside("log_in"))


def _work(site: Site) -> dict[str, Callable[[], float]]:
    api, first = site.stack.api, site.running[0].path

    def page(path: str) -> httpx.Response:
        return site.stack.http.get(f"{site.stack.origin}/admin/{path}", headers={"Cookie": site.session})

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
        name: partial(site.inside, task) for name, task in tasks.items()
    }


def _compare(*sides: dict[str, Callable[[], float]]) -> None:
    for name in sides[0]:
        times = defaultdict(list)
        for _ in range(ROUNDS + 1):
            for number, side in enumerate(sides):
                times[number].append(side[name]())
        small, large = (each[1:] for each in times.values())  # The first loads what loads late.
        compare(name, large, "A tenth", small, "≤ 1.5")


def _time(request: Callable[[], httpx.Response]) -> float:
    began = time.perf_counter()
    request().raise_for_status()
    return (time.perf_counter() - began) * 1000


def _enter(environ: dict[str, str]) -> None:
    os.environ |= environ | {"DJANGO_SETTINGS_MODULE": "kimo.settings"}
    django.setup()


def _call(name: str, *arguments: Any) -> Any:
    return getattr(import_module("benchmarks.inside"), name)(*arguments)
