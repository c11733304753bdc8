"""The entry points of Kimo's processes. Each imports only what it needs, when it starts, to save memory."""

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
from kimo.config import billing, name_servers, operating, serving
from kimo.core.observability import liveness, logs
from kimo.stack import programs
from kimo.stack.ports import require_free_port

if TYPE_CHECKING:
    from environments.meter.service import MeterConfig

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)


def web() -> None:
    from kimo.web import serve

    serve(config.web_address(), serving.shutdown_timeouts())


def gateway() -> None:
    """Run the reverse proxy in front of web and the workloads, until a stop signal."""
    import uvloop

    _set_up_django()
    from environments.gateway.server import Gateway

    async def serve() -> None:
        stopping = asyncio.Event()
        for signum in STOP_SIGNALS:
            asyncio.get_running_loop().add_signal_handler(signum, stopping.set)
        await Gateway().serve(*config.bind(), stopping, *serving.shutdown_timeouts())

    require_free_port(*config.bind())
    uvloop.run(serve())


def worker() -> None:
    _run_celery_worker("worker", threads=6)


def courier() -> None:
    # A webhook takes one thread at most, and a thread is made only when all others are busy.
    _run_celery_worker("courier", threads=200)


def porter() -> None:
    # Concurrency limits bound its work. These threads suffice for all tasks that hold or await a slot.
    _run_celery_worker("porter", threads=100)


def beat() -> None:
    """Run Celery beat, which queues the periodic reconciles. Each one that it queues marks it alive."""
    from celery.signals import after_task_publish

    after_task_publish.connect(lambda **_: liveness.mark_alive(), weak=False)
    # Due times live in rows, so the schedule needs no file.
    _run_celery("beat", "--scheduler=kimo.celery:BeatScheduler")


def watcher() -> None:
    """Watch the runtime's pods, and collect the output of runs and local refusals, until a stop signal."""
    _set_up_django()
    from environments.controller.watcher import Watcher
    from environments.egress.recording import NodeRefusals
    from environments.runs.follower import follow_runs

    _serve_probe()
    process = Watcher()
    for signum in STOP_SIGNALS:
        signal.signal(signum, lambda *_: process.stopping.set())
    process.run(follow_runs, *([NodeRefusals().collect] if config.runtime() == "local" else []))


def egress() -> None:
    """Run the egress filter for the pods on Kubernetes, until a stop signal."""
    if config.runtime() != "kubernetes" or not (host := name_servers.egress_address()):
        raise config.BadSetting("This process needs KIMO_RUNTIME=kubernetes and KIMO_EGRESS_ADDRESS.")
    _set_up_django()
    from environments.egress.service import EgressService
    from environments.runtime.egress import is_host_name
    from environments.runtime.egress_filter.upstream import Outside

    host = config.bind()[0] if is_host_name(host) else host  # Behind a Service, the address is not its own.

    async def serve() -> None:
        stopping = asyncio.Event()
        for signum in STOP_SIGNALS:
            asyncio.get_running_loop().add_signal_handler(signum, stopping.set)
        await EgressService(Outside()).serve(host, stopping, *serving.shutdown_timeouts())

    _serve_probe()
    try:
        asyncio.run(serve())
    except OSError as error:
        raise SystemExit(f"The egress filter cannot listen at {host} on 53, 80 and 443: {error}") from None


def node() -> None:
    """Run the local runtime's node, which runs pods on this machine, with its meter."""
    from environments.meter.service import MeterService
    from environments.runtime.local.machine import NODE_NAME
    from environments.runtime.local.node import POLL_S, LocalNode
    from kimo.stack import engines

    home = config.home()
    with home.locked("node"), asyncio.Runner() as runner:
        # These depend on the user's id, which is 0 once the engine has entered a user namespace.
        node_socket, meter_setup = home.node_socket, _meter_setup()
        engine = engines.choose(home, runner)
        host, ports = config.bind()[0], config.local_ports()
        process = LocalNode(engine, home.workspaces, home.folder("node"), config.disk(), host, ports)
        sample_usage = process.usage_sampler.sample_usage
        service = MeterService(
            meter_setup, NODE_NAME, process.list_running, lambda: POLL_S, sample_usage=sample_usage
        )
        with closing(service.start()):
            runner.run(process.serve(node_socket))


def meter() -> None:
    """Meter the pods on the Kubernetes node KIMO_NODE_NAME, or on every node if that is unset."""
    from environments.meter import fleet
    from environments.runtime.kubernetes.client import KubernetesClient
    from environments.runtime.kubernetes.kubelet import Kubelet
    from environments.runtime.kubernetes.kubelet_connection import MeterToken
    from environments.runtime.kubernetes.nodes import KubernetesNodes

    stopping = threading.Event()
    for signum in STOP_SIGNALS:
        signal.signal(signum, lambda *_: stopping.set())
    _serve_probe()
    client = KubernetesClient(config.kubeconfig())
    namespace, ca_file = config.namespace(), billing.kubelet_ca_file()
    token = MeterToken(client, namespace, config.text("KIMO_KUBELET_TOKEN_FILE"))
    kubelet_at = partial(Kubelet, client, ca_file=ca_file, meter_token=token, namespace=namespace)
    with config.home().locked("meter"):
        if not (name := config.text("KIMO_NODE_NAME")):
            fleet.run(_meter_setup(), KubernetesNodes(client), kubelet_at, stopping)
            return
        kubelet = kubelet_at(billing.kubelet_url())
        with closing(fleet.start_meter(_meter_setup(), name, kubelet, is_on_node=True)):
            stopping.wait()


PROCESSES: dict[str, Callable[[], None]] = {
    process.__name__: process
    for process in (web, gateway, worker, courier, porter, beat, watcher, egress, node, meter)
}


def run(name: str) -> None:
    """Raise the limit on open files, set up logging and signals, and run the named process until it stops."""
    with suppress(ValueError, OSError):  # The usual 1024 sockets are too few for a proxy.
        hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(
            resource.RLIMIT_NOFILE, (min(hard_limit, 65536) if hard_limit > 0 else 10240, hard_limit)
        )
    os.environ.setdefault("DJANGO_SETTINGS_MODULE", "kimo.settings")
    logs.configure(name, operating.logging())
    # This lasts until the process sets its own handler. Process 1 of a container would ignore SIGTERM.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    if config.runtime() == "local":
        programs.add_fetched_tools_to_path()
    PROCESSES[name]()


def _set_up_django() -> None:
    """Set up Django, and exempt what it imports from garbage collection, which saves a fifth of a start."""
    import django

    gc.disable()
    django.setup()
    gc.freeze()
    gc.enable()


def _serve_probe(is_blocked_by_outage: Callable[[], bool] = lambda: False) -> None:
    """Serve the liveness probe on a thread, if KIMO_PROBE_PORT is set."""
    if address := serving.probe_address():
        require_free_port(*address, setting="KIMO_PROBE_PORT")
        liveness.serve(*address, is_blocked_by_outage)


def _meter_setup() -> "MeterConfig":
    from environments.meter.client import MeterClient
    from environments.meter.service import MeterConfig

    link = MeterClient(billing.meter_destination(), billing.meter_tokens()[0])
    return MeterConfig(config.home().folder("meter"), link, billing.meter_interval_s())


def _run_celery_worker(process: str, *, threads: int) -> None:
    """Run a Celery worker on the process's queue, with a pool of threads, until it is stopped."""
    os.environ["CELERY_CUSTOM_WORKER_POOL"] = "kimo.core.scheduling.task_pool:FairTaskPool"
    from celery.signals import worker_init, worker_ready

    from kimo.celery import LivenessStep, app
    from kimo.core.scheduling import queues

    app.steps["consumer"].add(LivenessStep)
    if process != "courier":
        # Python can fail an import of packages that import each other if two threads begin it at once.
        worker_init.connect(lambda **_: _import_runtime(), weak=False)
    reporter = threading.Thread(target=queues.report_forever, args=[process], daemon=True)
    worker_ready.connect(lambda **_: reporter.start(), weak=False)
    options = (f"--queues={queues.QUEUES[process]}", "--pool=custom", f"--concurrency={threads}")
    _run_celery("worker", *options, "--without-gossip", "--without-mingle", "--without-heartbeat")


def _import_runtime() -> None:
    from django.conf import settings

    import_module(f"environments.runtime.{settings.RUNTIME}.workloads")


def _run_celery(*arguments: str) -> None:
    """Serve the liveness probe, set up Django, and run the `celery` command with these arguments."""
    from celery.signals import setup_logging

    from kimo.celery import app
    from kimo.core import redis

    _serve_probe(is_blocked_by_outage=lambda: not redis.is_reachable())  # Celery's loop stalls without Redis.
    setup_logging.connect(lambda **_: None, weak=False)  # Django's settings say how to log.
    # The danger to a worker that runs as root is pickle, and Kimo's accepts only JSON.
    os.environ.setdefault("C_FORCE_ROOT", "1")
    warnings.filterwarnings("ignore", "You're running the worker with superuser privileges")
    _set_up_django()
    app.start(["--quiet", *arguments])
