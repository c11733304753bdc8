"""Kimo as a cluster runs it: several copies of each process, with Services in front."""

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
from tests.support.api import PLAIN, Api
from tests.support.balancer import Balancer
from tests.support.stack import RunningKimo
from tests.support.waiting import eventually, free_port

KIMO = (sys.executable, "-m", "kimo")
START_S = 300


@dataclass
class Spec:
    name: str
    command: Sequence[str]
    environ: dict[str, str]
    copies: int = 2
    own: Callable[["Copy"], dict[str, str]] = lambda copy: {}
    """Settings that differ from copy to copy, as a port must where all share one address."""
    readiness: str | None = None
    """A path that answers 200 once a web or gateway may join its Service. Without one, an open port does."""


@dataclass(eq=False)
class Copy:
    """It keeps its port and its folder when it is started again."""

    spec: Spec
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
            return not self.spec.readiness or httpx.get(url, **PLAIN).is_success
        return False


class Fleet(RunningKimo):
    """Entering it starts PostgreSQL and Redis. Give `settings` to a `run` that migrates, then to `start`."""

    def __init__(self, folder):
        self.services = {"gateway": Balancer(), "web": Balancer()}
        super().__init__(folder, self.services["gateway"].port)
        self.folder, self.copies, self.stopping = Path(folder), {}, threading.Event()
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
            # A child dies with the thread that started it, so one thread starts them all and outlives them.
            self.parent = running.enter_context(ThreadPoolExecutor(1))
            self.supervisor = running.enter_context(Supervisor(PidRegistry(self.home.folder("pids"))))
            for name, start in {"redis": servers.start_redis, "postgres": servers.start_postgres}.items():
                self.parent.submit(start, self.supervisor, self.home).result()
                self.copies[name] = [server := Copy(Spec(name, (), {}), self.home.path)]
                (server.child,) = self.supervisor.groups[-1]
            (tender := threading.Thread(target=self._tend, daemon=True)).start()
            running.callback(tender.join)
            running.callback(self.stopping.set)
            self.running = running.pop_all()
        return self

    def __exit__(self, *_):
        self.running.close()

    def run(self, spec):
        """To its end, as a Job. Returns what it printed."""
        environ = self._environ(Copy(spec, self.folder / spec.name))
        done = subprocess.run(spec.command, env=environ, capture_output=True, text=True, timeout=START_S)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def start(self, *specs):
        """Returns once Kimo is ready. From now on, a copy that ends is started again."""
        copies = [Copy(spec, self.folder / f"{spec.name}-{n}") for spec in specs for n in range(spec.copies)]
        output = {"stdout": self.output, "stderr": self.output}
        services = [
            SupervisedService(
                copy.folder.name, copy.spec.command, options={"env": self._environ(copy), **output}
            )
            for copy in copies
        ]
        self.parent.submit(self.supervisor.start, *services).result()
        for copy, child in zip(copies, self.supervisor.groups[-1], strict=True):
            copy.child = child
            self.copies[copy.spec.name] = [*self.copies.get(copy.spec.name, ()), copy]
        try:
            eventually(lambda: self.is_whole() and self.is_ready(), START_S)
        except (AssertionError, httpx.TransportError):
            raise AssertionError(f"The fleet did not start:\n{self.said()[-5000:]}") from None

    def is_whole(self):
        """Every copy runs, and is in its Service if it has one."""
        return all(
            (process := copy.process)
            and process.poll() is None
            and (name not in self.services or copy.served_by is process)
            for name, copies in self.copies.items()
            for copy in copies
        )

    def stop(self, copy, *, still_served_s=0, grace_s=30):
        """As when its pod is deleted, of which a Service may hear late. Returns its exit code."""
        process = self.running_process(copy)
        if not still_served_s:
            self._withdraw(copy)
        process.send_signal(copy.child.service.stop_signal)
        with suppress(subprocess.TimeoutExpired):
            process.wait(still_served_s)
        self._withdraw(copy)
        with suppress(subprocess.TimeoutExpired):
            process.wait(grace_s - still_served_s)
        process.kill()
        return process.wait()

    def stop_for_good(self):
        """All but PostgreSQL and Redis."""
        self.stopping.set()
        copies = [copy for name in self.copies.keys() - {"postgres", "redis"} for copy in self.copies[name]]
        for copy in copies:
            self.kill(copy)

    def kill(self, copy, signum=signal.SIGKILL):
        process = self.running_process(copy)
        process.send_signal(signum)
        process.wait()

    def running_process(self, copy):
        return eventually(lambda: (process := copy.process).poll() is None and process)

    def _environ(self, copy):
        """Like a pod, a copy has an address of its own, and a home of its own unless it is given one."""
        inherited = {name: os.environ[name] for name in ("PATH", "HOME", "KIMO_CACHE") if name in os.environ}
        address = {
            "gateway": {"KIMO_BIND": "127.0.0.1", "KIMO_PORT": str(copy.port)},
            "web": {"KIMO_WEB_ADDRESS": f"127.0.0.1:{copy.port}"},
        }.get(copy.spec.name, {})
        return inherited | {"KIMO_HOME": str(copy.folder)} | copy.spec.environ | address | copy.spec.own(copy)

    def _withdraw(self, copy):
        if service := self.services.get(copy.spec.name):
            service.back_ends.discard(copy.port)

    def _tend(self):
        while not self.stopping.wait(0.2):
            self.parent.submit(self.supervisor.restart_exited).result()
            for name, service in self.services.items():
                for copy in self.copies.get(name, ()):
                    if (process := copy.process) is not copy.served_by:
                        self._withdraw(copy)
                        if process and copy.answers():
                            service.back_ends.add(copy.port)
                            copy.served_by = process
