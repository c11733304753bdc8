"""A first and a further command, against a plain GET of a session. Then a large file, for its memory."""

import hashlib
import os
import threading
import time
from collections.abc import Callable, Iterator
from datetime import datetime
from pathlib import Path
from statistics import median

import psutil

from tests.cluster.cluster import TestCluster
from tests.support.api import Session, expect
from tests.support.stack import Stack
from tests.support.waiting import eventually

ROUNDS = 25
CALLS_PER_ROUND = 8
FILE_MIB = 1024
KIMO = ("web", "gateway", "worker", "courier", "porter", "beat", "watcher", "node")


def run(folder: Path) -> None:
    for name in ("local", "kubernetes"):
        (folder / name).mkdir()
    with Stack(folder / "local") as stack:
        _measure("local", stack)
    with (
        TestCluster(folder / "cluster") as cluster,
        Stack(folder / "kubernetes", **cluster.namespace().settings()) as stack,
    ):
        _measure("test cluster", stack)


def _measure(runtime: str, stack: Stack) -> None:
    stack.api.delete(f"environments/{stack.api.all('environments')[0]['id']}")
    times = _commands(stack)
    print(f"  {runtime}")
    for label, each in times.items():
        ratio = f", {median(each) / median(times['GET']):.1f} times" if "command" in label else ""
        print(f"    {label}: {median(each):.1f} ms ({min(each):.1f} to {max(each):.1f}){ratio}")
    _large_file(stack)


def _commands(stack: Stack) -> dict[str, list[float]]:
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


def _large_file(stack: Stack) -> None:
    session, piece = stack.session(), os.urandom(2**20)
    sent, received, done = hashlib.sha256(), hashlib.sha256(), threading.Event()
    processes = {name: process for name in KIMO if (process := stack.process(name))}
    processes["guest"] = max(
        (each for each in psutil.process_iter(["name"]) if each.info["name"] == "kimo-guest"),
        key=psutil.Process.create_time,
    )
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
    print(f"    1 GiB: in {uploaded - began:.1f} s, out {time.perf_counter() - uploaded:.1f} s")
    print("    grew by (MiB): " + ", ".join(f"{name} {mib:.1f}" for name, mib in growth.items()))
