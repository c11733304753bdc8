"""Kimo's processes. Each imports what it needs only once it starts, and so carries no other's weight."""

import asyncio
import gc
import os
import resource
import signal
import sys
import threading
import warnings
from collections.abc import Callable
from contextlib import closing, suppress
from functools import partial
from importlib import import_module
from typing import TYPE_CHECKING

from kimo import config
from kimo.config import billing, operating, serving
from kimo.core.observability import liveness, logs
from kimo.stack import programs
from kimo.stack.checks import require_free_port

if TYPE_CHECKING:
    from environments.meter.service import Setup

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)


def web() -> None:
    from kimo.web import serve

    serve(config.web_address(), serving.stop())


def gateway() -> None:
    import uvloop

    _set_up_django()
    from environments.gateway.server import Gateway

    async def serve() -> None:
        stopping = asyncio.Event()
        for signum in STOP_SIGNALS:
            asyncio.get_running_loop().add_signal_handler(signum, stopping.set)
        await Gateway().serve(*config.bind(), stopping, *serving.stop())

    require_free_port(*config.bind())
    uvloop.run(serve())


def worker() -> None:
    _celery_worker("worker", threads=6)


def courier() -> None:
    # A webhook takes one thread at most, and a thread is made only when all others are busy.
    _celery_worker("courier", threads=200)


def porter() -> None:
    # Its concurrency limits bound the work. This is enough for all that hold one or wait for one.
    _celery_worker("porter", threads=100)


def beat() -> None:
    from celery.signals import after_task_publish

    after_task_publish.connect(lambda **_: liveness.pulse(), weak=False)
    # Due times live in rows, so the schedule needs no file.
    _celery("beat", "--scheduler=kimo.celery:Scheduler")


def watcher() -> None:
    _set_up_django()
    from environments.controller.watcher import Watcher
    from environments.runs.follower import follow_runs

    _answer_probes()
    process = Watcher()
    for signum in STOP_SIGNALS:
        signal.signal(signum, lambda *_: process.stopping.set())
    process.run(follow_runs)


def node() -> None:
    from environments.meter.service import Service
    from environments.runtime.local.machine import NAME
    from environments.runtime.local.node import LOOK_S, Node
    from kimo.stack import engines

    home = config.home()
    with home.locked("node"), asyncio.Runner() as runner:
        # These depend on the user's id, which is 0 once the engine has entered a user namespace.
        node_socket, meter_setup = home.node_socket, _meter_setup()
        engine = engines.choose(home, runner)
        process = Node(
            engine,
            home.workspaces,
            home.folder("node"),
            config.disk(),
            config.bind()[0],
            config.local_ports(),
        )
        with closing(Service(meter_setup, NAME, process.running, LOOK_S).start()):
            runner.run(process.serve(node_socket))


def meter() -> None:
    """On Kubernetes: of the node that it is on, or with no KIMO_NODE_NAME, of all."""
    from environments.meter import fleet
    from environments.meter.service import Service
    from environments.runtime.kubernetes.client import Client
    from environments.runtime.kubernetes.kubelet import LOOK_S, Kubelet
    from environments.runtime.kubernetes.nodes import KubernetesNodes

    stopping = threading.Event()
    for signum in STOP_SIGNALS:
        signal.signal(signum, lambda *_: stopping.set())
    _answer_probes()
    client = Client(config.kubeconfig())
    kubelet_at = partial(
        Kubelet, client, authority=config.text("KIMO_KUBELET_CA"), namespace=config.namespace()
    )
    with config.home().locked("meter"):
        if not (name := config.text("KIMO_NODE_NAME")):
            fleet.run(_meter_setup(), KubernetesNodes(client), kubelet_at, stopping)
            return
        see = kubelet_at(billing.kubelet_url()).running
        with closing(Service(_meter_setup(), name, see, LOOK_S).start()):
            stopping.wait()


PROCESSES: dict[str, Callable[[], None]] = {
    process.__name__: process
    for process in (web, gateway, worker, courier, porter, beat, watcher, node, meter)
}


def run(name: str) -> None:
    with suppress(ValueError, OSError):  # The usual 1024 sockets are too few for a proxy.
        most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(most, 65536) if most > 0 else 10240, most))
    os.environ.setdefault("DJANGO_SETTINGS_MODULE", "kimo.settings")
    logs.begin(name, operating.logging())
    # Until it has a handler of its own. A container's first process would ignore the signal.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    if config.runtime() == "local":
        programs.add_fetched_tools_to_path()
    PROCESSES[name]()


def _set_up_django() -> None:
    import django

    # What is imported stays for good, and searching it for garbage is a fifth of a start.
    gc.disable()
    django.setup()
    gc.freeze()
    gc.enable()


def _answer_probes(is_excused: Callable[[], bool] = lambda: False) -> None:
    if address := serving.probe_address():
        require_free_port(*address, setting="KIMO_PROBE_PORT")
        liveness.serve(*address, is_excused)


def _meter_setup() -> "Setup":
    from environments.meter.link import Link
    from environments.meter.service import Setup

    link = Link(billing.meter_destination(), billing.meter_token())
    return Setup(config.home().folder("meter"), link, billing.meter_interval_s())


def _celery_worker(process: str, *, threads: int) -> None:
    from celery.signals import worker_init, worker_ready

    from kimo.celery import Pulse, app
    from kimo.core.scheduling import queues

    app.steps["consumer"].add(Pulse)
    if process != "courier":
        # Python can fail an import of packages that import each other if two threads begin it at once.
        worker_init.connect(lambda **_: _import_runtime(), weak=False)
    pulse = threading.Thread(target=queues.keep_reporting, args=[process], daemon=True)
    worker_ready.connect(lambda **_: pulse.start(), weak=False)
    alone = ("--without-gossip", "--without-mingle", "--without-heartbeat")
    _celery(
        "worker", f"--queues={queues.QUEUES[process]}", "--pool=threads", f"--concurrency={threads}", *alone
    )


def _import_runtime() -> None:
    from django.conf import settings

    import_module(f"environments.runtime.{settings.RUNTIME}.workloads")


def _celery(*arguments: str) -> None:
    from celery.signals import setup_logging

    from kimo.celery import app
    from kimo.core import redis

    _answer_probes(is_excused=lambda: not redis.answers())  # Celery's loop stands still without it.
    setup_logging.connect(lambda **_: None, weak=False)  # Django's settings say how to log.
    # The danger to a worker that runs as root is pickle, and Kimo's accepts only JSON.
    os.environ.setdefault("C_FORCE_ROOT", "1")
    warnings.filterwarnings("ignore", "You're running the worker with superuser privileges")
    _set_up_django()
    app.start(["--quiet", *arguments])
