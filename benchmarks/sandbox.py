"""Times a session's first and later commands against a GET, and measures memory use for a large file."""

import hashlib
import os
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from datetime import datetime
from pathlib import Path

import psutil

from benchmarks.figures import compare, need_cluster, row, spread
from tests.cluster.cluster import TestCluster
from tests.support.api import Session, expect
from tests.support.stack import Stack
from tests.support.waiting import eventually

ROUNDS = 15
CALLS_PER_ROUND = 8
FILE_MIB = 1024
PROCESSES = ("web", "gateway", "worker", "courier", "porter", "beat", "watcher", "node")


def run(folder: Path) -> None:
    for name in ("local", "kubernetes"):
        (folder / name).mkdir()
    with Stack(folder / "local") as stack:
        _measure("Local", stack)
        _measure_large_file(stack, stack.process("node"))
        _measure_cli(stack)
    need_cluster()
    with (
        TestCluster(folder / "cluster") as cluster,
        Stack(folder / "kubernetes", **cluster.namespace().settings()) as stack,
    ):
        _measure("Test cluster", stack)
        _measure_large_file(stack, psutil.Process(cluster.processes["node-1"].pid))


def _measure(runtime: str, stack: Stack) -> None:
    stack.api.delete(f"environments/{stack.api.all('environments')[0]['id']}")
    times = _time_commands(stack)
    compare(f"{runtime}: create, to a first output", times["first command"], "A GET", times["GET"], "≤ 15")
    compare("A further command", times["further command"], "A GET", times["GET"], "≤ 6")
    row("Time in `pending`", spread(times["pending"]), target="< 10 ms")


def _measure_cli(stack: Stack) -> None:
    environ = os.environ | {"KIMO_URL": stack.origin, "KIMO_API_KEY": stack.api.key}
    for words in ("--help", "sessions list -n 20", "run true"):
        times = []
        for _ in range(5):
            began = time.perf_counter()
            command = [sys.executable, "-m", "kimo", *words.split()]
            subprocess.run(command, env=environ, stdin=subprocess.DEVNULL, capture_output=True, check=True)
            times.append((time.perf_counter() - began) * 1000)
        row(f"`kimo {words}`", spread(times))


def _time_commands(stack: Stack) -> dict[str, list[float]]:
    api, template = stack.api, stack.api.create("templates", name="pooled", pool_size=1)
    times: dict[str, list[float]] = {
        label: [] for label in ("GET", "first command", "further command", "pending")
    }

    def timed(label: str, call: Callable[[], Session]) -> Session:
        began = time.perf_counter()
        result = call()
        times[label].append((time.perf_counter() - began) * 1000)
        return result

    def greet(session: Session) -> Session:
        if session.output("echo hi") != "hi\n":
            raise SystemExit("A command's output was wrong.")
        return session

    for _ in range(ROUNDS):
        eventually(
            lambda: api.read(f"templates/{template['id']}")["spares"] and len(api.all("pods")) == 1, 60
        )
        session = timed("first command", lambda: greet(api.session(template="pooled")))
        eventually(lambda: api.read(f"templates/{template['id']}")["spares"], 60)
        for _ in range(CALLS_PER_ROUND):
            timed("GET", lambda session=session: api.read(session.path))
            timed("further command", lambda session=session: greet(session))
        if session["start"] != "warm":
            raise SystemExit("A start that should have been warm was not.")
        admitted, placed = (datetime.fromisoformat(change["at"]) for change in session.trace()[:2])
        times["pending"].append((placed - admitted).total_seconds() * 1000)
        session.delete()
    return times


def _measure_large_file(stack: Stack, node: psutil.Process) -> None:
    session, piece = stack.session(), os.urandom(2**20)
    sent, received, done = hashlib.sha256(), hashlib.sha256(), threading.Event()
    processes = {name: process for name in PROCESSES if (process := stack.process(name))}
    guests = (each for each in node.children(recursive=True) if each.name() == "kimo-guest")
    processes["guest"] = max(guests, key=psutil.Process.create_time)
    before = {name: process.memory_info().rss for name, process in processes.items()}
    growth = dict.fromkeys(processes, 0.0)

    def watch() -> None:
        while not done.wait(0.02):
            for name, process in processes.items():
                growth[name] = max(growth[name], (process.memory_info().rss - before[name]) / 2**20)

    def pieces() -> Iterator[bytes]:
        for _ in range(FILE_MIB):
            sent.update(piece)
            yield piece

    threading.Thread(target=watch, daemon=True).start()
    began = time.perf_counter()
    expect(stack.api.put(session.file("large"), content=pieces()), 200)
    uploaded = time.perf_counter()
    with stack.api.stream("GET", session.file("large")) as answer:
        for chunk in answer.iter_raw():
            received.update(chunk)
    done.set()
    if received.digest() != sent.digest():
        raise SystemExit("The file came back changed.")
    row("A file of 1 GiB, in and out", f"{uploaded - began:.1f} s and {time.perf_counter() - uploaded:.1f} s")
    most = max(growth, key=growth.__getitem__)
    row("Most growth of any process meanwhile", f"{growth[most]:.1f} MiB ({most})", target="≤ 50 MiB")
