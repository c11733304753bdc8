"""Runs Kimo as a cluster does: several replicas of each process, with Services in front."""

import os
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, field
from pathlib import Path

import httpx

from kimo.core.child_processes import PidRegistry
from kimo.core.db.ids import random_label
from kimo.stack import servers
from kimo.stack.supervisor import SupervisedService, Supervisor
from tests.support.api import LOOPBACK_OPTIONS, Api
from tests.support.balancer import Balancer
from tests.support.stack import RunningKimo
from tests.support.waiting import eventually, free_port

KIMO = (sys.executable, "-m", "kimo")
START_TIMEOUT_S = 300


@dataclass
class ProcessSpec:
    name: str
    command: Sequence[str]
    environ: dict[str, str]
    replicas: int = 2
    replica_environ: Callable[["Replica"], dict[str, str]] = lambda replica: {}
    """Returns the settings that differ between replicas, such as a port when all share one address."""
    readiness: str | None = None
    """A replica joins its Service once this path answers 200. With None, an open port is enough."""


@dataclass(eq=False)
class Replica:
    """One replica of a process. Its port and its folder stay the same across restarts."""

    spec: ProcessSpec
    folder: Path
    port: int = field(default_factory=free_port)
    child = None
    served_by = None
    """The process that last joined the Service."""

    @property
    def process(self):
        return self.child.process

    def answers(self):
        with suppress(OSError, httpx.TransportError):
            socket.create_connection(("127.0.0.1", self.port), timeout=1).close()
            url = f"http://127.0.0.1:{self.port}{self.spec.readiness}"
            return not self.spec.readiness or httpx.get(url, **LOOPBACK_OPTIONS).is_success
        return False


class Fleet(RunningKimo):
    """A replicated Kimo. Entering it starts PostgreSQL and Redis.

    Pass `settings` first to a `run` that migrates the database, and then to `start`.
    """

    def __init__(self, folder):
        self.services = {"gateway": Balancer(), "web": Balancer()}
        super().__init__(folder, self.services["gateway"].port)
        self.folder, self.replicas, self.stopping = Path(folder), {}, threading.Event()
        self.api = Api(self.origin, f"key-{random_label(20)}")
        self.settings = {
            "KIMO_DATABASE_URL": self.home.database_url,
            "KIMO_REDIS_URL": f"unix://{self.home.redis_socket}",
            "KIMO_SECRET_KEY": random_label(50),
            "KIMO_API_KEY": self.api.key,
            "KIMO_PUBLIC_URL": self.origin,
            "KIMO_WEB_ADDRESS": f"127.0.0.1:{self.services['web'].port}",
            "KIMO_WEBHOOK_ALLOWED_NETWORKS": "127.0.0.1/32",
        }

    def __enter__(self):
        self.home.prepare()
        with ExitStack() as running:
            for service in self.services.values():
                running.enter_context(closing(service))
            self.output = running.enter_context(self.log.open("a"))
            # A child dies with the thread that started it, so one long-lived thread starts them all.
            self.parent = running.enter_context(ThreadPoolExecutor(1))
            self.supervisor = running.enter_context(Supervisor(PidRegistry(self.home.folder("pids"))))
            for name, start in {"redis": servers.start_redis, "postgres": servers.start_postgres}.items():
                self.parent.submit(start, self.supervisor, self.home).result()
                self.replicas[name] = [server := Replica(ProcessSpec(name, (), {}), self.home.path)]
                (server.child,) = self.supervisor.groups[-1]
            (thread := threading.Thread(target=self._supervise, daemon=True)).start()
            running.callback(thread.join)
            running.callback(self.stopping.set)
            self.running = running.pop_all()
        return self

    def __exit__(self, *_):
        self.running.close()

    def run(self, spec):
        """Run a command to completion, as a Job does, and return its stdout."""
        environ = self._environ(Replica(spec, self.folder / spec.name))
        done = subprocess.run(
            spec.command, env=environ, capture_output=True, text=True, timeout=START_TIMEOUT_S
        )
        assert done.returncode == 0, done.stderr
        return done.stdout

    def start(self, *specs):
        """Start the replicas, and wait until Kimo is ready. A replica that exits is restarted."""
        replicas = [
            Replica(spec, self.folder / f"{spec.name}-{n}") for spec in specs for n in range(spec.replicas)
        ]
        output = {"stdout": self.output, "stderr": self.output}
        services = [
            SupervisedService(
                replica.folder.name, replica.spec.command, options={"env": self._environ(replica), **output}
            )
            for replica in replicas
        ]
        self.parent.submit(self.supervisor.start, *services).result()
        for replica, child in zip(replicas, self.supervisor.groups[-1], strict=True):
            replica.child = child
            self.replicas[replica.spec.name] = [*self.replicas.get(replica.spec.name, ()), replica]
        try:
            eventually(lambda: self.all_replicas_are_up() and self.is_ready(), START_TIMEOUT_S)
        except (AssertionError, httpx.TransportError):
            raise AssertionError(f"The fleet did not start:\n{self.read_log()[-5000:]}") from None

    def all_replicas_are_up(self):
        """Return whether every replica is running, and is in its Service if it has one."""
        return all(
            (process := replica.process)
            and process.poll() is None
            and (name not in self.services or replica.served_by is process)
            for name, replicas in self.replicas.items()
            for replica in replicas
        )

    def stop(self, replica, *, still_served_s=0, grace_s=30):
        """Stop a replica as the deletion of its pod would, and return its exit code.

        Its Service keeps sending it connections for `still_served_s` after the signal.
        """
        process = self.running_process(replica)
        if not still_served_s:
            self._remove_from_service(replica)
        process.send_signal(replica.child.service.stop_signal)
        with suppress(subprocess.TimeoutExpired):
            process.wait(still_served_s)
        self._remove_from_service(replica)
        with suppress(subprocess.TimeoutExpired):
            process.wait(grace_s - still_served_s)
        process.kill()
        return process.wait()

    def kill_kimo_processes(self):
        """Kill every process except PostgreSQL and Redis, and restart none."""
        self.stopping.set()
        replicas = [
            replica
            for name in self.replicas.keys() - {"postgres", "redis"}
            for replica in self.replicas[name]
        ]
        for replica in replicas:
            self.kill(replica)

    def kill(self, replica, signum=signal.SIGKILL):
        process = self.running_process(replica)
        process.send_signal(signum)
        process.wait()

    def running_process(self, replica):
        return eventually(lambda: (process := replica.process).poll() is None and process)

    def _environ(self, replica):
        """Return a replica's environment, with its own address and, by default, its own home."""
        inherited = {name: os.environ[name] for name in ("PATH", "HOME", "KIMO_CACHE") if name in os.environ}
        address = {
            "gateway": {"KIMO_BIND": "127.0.0.1", "KIMO_PORT": str(replica.port)},
            "web": {"KIMO_WEB_ADDRESS": f"127.0.0.1:{replica.port}"},
        }.get(replica.spec.name, {})
        return (
            inherited
            | {"KIMO_HOME": str(replica.folder)}
            | replica.spec.environ
            | address
            | replica.spec.replica_environ(replica)
        )

    def _remove_from_service(self, replica):
        if service := self.services.get(replica.spec.name):
            service.back_ends.discard(replica.port)

    def _supervise(self):
        """Restart the replicas that have exited, and add each to its Service once it is ready."""
        while not self.stopping.wait(0.2):
            self.parent.submit(self.supervisor.restart_exited).result()
            for name, service in self.services.items():
                for replica in self.replicas.get(name, ()):
                    if (process := replica.process) is not replica.served_by:
                        self._remove_from_service(replica)
                        if process and replica.answers():
                            service.back_ends.add(replica.port)
                            replica.served_by = process
