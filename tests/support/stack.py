"""Runs a complete Kimo, which tests use from outside."""

import os
import re
import signal
import socket
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import psutil
import redis
from websockets.sync.client import connect

from environments.runtime.local.workloads import LocalWorkloads
from kimo.core.child_processes import die_with_parent
from kimo.stack.home import Home
from tests.support.api import LOOPBACK_OPTIONS, Api
from tests.support.waiting import eventually, free_port


class RunningKimo:
    """The operations of a test on a running Kimo, however it was started."""

    namespace = proxy = None

    def __init__(self, folder, port):
        self.home, self.log, self.port = Home(Path(folder, "kimo")), Path(folder, "kimo.log"), port
        self.origin, self.summary = f"http://localhost:{port}", {}
        self.http = httpx.Client(timeout=60, limits=httpx.Limits(max_connections=None), **LOOPBACK_OPTIONS)

    def read_log(self, offset=0):
        return self.log.read_bytes()[offset:].decode(errors="replace")

    def is_ready(self):
        return self.http.get(f"{self.origin}/readyz").status_code == 200

    @contextmanager
    def cleaning_up(self):
        """Delete what the test left running, and fail if any process logged a crash."""
        offset = self.log.stat().st_size
        yield
        print(self.read_log(offset))
        eventually(self.is_ready)
        for environment in self.api.all("environments", limit=1000):
            if environment["url"] != self.summary.get("Demo"):
                self.api.delete(f"environments/{environment['id']}")
        for instance in self.api.all("instances", live=True, limit=1000):
            self.api.delete(f"instances/{instance['id']}")
        for session in self.api.all("sessions", live=True, limit=1000):
            self.api.delete(f"sessions/{session['id']}")
        for template in self.api.all("templates", state="ready", limit=1000):
            if template["pool_size"]:
                self.api.post(f"templates/{template['id']}:deprecate")
        for webhook in self.api.all("webhooks"):
            self.api.delete(f"webhooks/{webhook['id']}")
        assert not self.crashes(offset)

    def crashes(self, offset=0):
        """Return the tracebacks in the log that pass through Kimo's own code."""
        tracebacks = re.findall(r"Traceback.*\n(?:  .*\n)+.*", self.read_log(offset))
        return [
            each
            for each in tracebacks
            if re.search(r"  File .*/(environments|projects|billing|kimo/(core|ops))/", each)
        ]

    def redis(self):
        return redis.Redis(unix_socket_path=str(self.home.redis_socket))

    def delete_pod(self, environment):
        """Delete a workload's pod directly in the runtime, as an administrator or an eviction would."""
        if self.namespace:
            self.namespace.kubectl("delete", "pod", f"-lkimo.dev/owner={environment.id}", "--wait=false")
        else:
            node = LocalWorkloads(self.home.node_socket)
            node.delete(node.list(environment.id)[0])

    def leftovers(self, owner_id):
        """Return the pods and other objects that the runtime still has for this owner."""
        if self.namespace:
            return self.namespace.objects(owner_id)
        node = LocalWorkloads(self.home.node_socket)
        return [*node.list(owner_id), *(ref for ref in node.list_attachments() if ref.owner.id == owner_id)]

    def environment(self, definition=None, *, ttl=None, **body):
        ttls = {"agent_ttl_s": ttl, "app_ttl_s": ttl} if ttl else {}
        return self.api.environment(definition, **{"public": True, **ttls, **body})

    def session(self, definition=None, **body):
        return self.api.session(definition, **body).becomes("running")

    def sleeping(self, definition=None, **body):
        """Return a new environment that has started once, is suspended, and has no pod."""
        environment = self.environment(definition, **body).becomes("active")
        environment.do("suspend")
        eventually(lambda: not environment.pods())
        return environment

    def address(self, url, path="/", headers=None):
        """Return httpx arguments that reach a workload's URL through 127.0.0.1.

        Not every resolver maps *.localhost to this machine.
        """
        host = httpx.URL(getattr(url, "url", url)).netloc.decode()
        return {"url": f"http://127.0.0.1:{self.port}{path}", "headers": {"Host": host, **(headers or {})}}

    def request(self, environment, path="/", method="GET", headers=None, **options):
        response = self.http.request(method, **self.address(environment, path, headers), **options)
        self.http.cookies.clear()
        return response

    def connect(self):
        return socket.create_connection(("127.0.0.1", self.port), timeout=30)

    def websocket(self, environment, **options):
        return connect(
            environment.url.replace("http", "ws") + "/socket", sock=self.connect(), proxy=None, **options
        )


class Stack(RunningKimo):
    """A Kimo that is started by `kimo up`."""

    def __init__(self, folder, command=(sys.executable, "-m", "kimo", "up"), options=None, **settings):
        super().__init__(folder, free_port())
        self.command, self.options = command, options or {}
        self.environ = {name: value for name, value in os.environ.items() if name != "DJANGO_SETTINGS_MODULE"}
        # The sweep never runs, so no test passes because of it.
        self.environ |= {"KIMO_HOME": str(self.home.path), "KIMO_PORT": str(self.port), "KIMO_SWEEP_S": "1h"}
        self.environ |= {"KIMO_WEBHOOK_ALLOWED_NETWORKS": "127.0.0.1/32", **settings}

    def __enter__(self):
        self.summary = self.start()
        self.api = Api(self.origin, self.summary["API key"])
        return self

    def __exit__(self, *_):
        self.stop()

    def start(self):
        """Start `kimo up`, wait until it is ready, and return its printed summary as a dict."""
        with self.log.open("a") as log:
            offset = log.tell()
            self.up = subprocess.Popen(
                self.command,
                env=self.environ,
                stdout=log,
                stderr=log,
                preexec_fn=die_with_parent(signal.SIGTERM),
                **self.options,
            )
        eventually(lambda: "Ctrl-C" in self.read_log(offset) or self.up.poll() is not None, 600)
        assert "Kimo is ready" in self.read_log(offset), self.read_log(offset)
        return dict(re.findall(r"^  (\w[\w ]+): +(.+)$", self.read_log(offset), re.M))

    def stop(self):
        self.up.send_signal(signal.SIGINT)
        return self.up.wait(60)

    def processes(self):
        return [root := psutil.Process(self.up.pid), *root.children(recursive=True)]

    def process(self, name):
        """Return the supervisor's child of that name (a Kimo process, "postgres" or "redis"), or None."""
        for child in psutil.Process(self.up.pid).children():
            with suppress(psutil.Error, IndexError):
                program = child.name().replace("valkey", "redis").removesuffix("-server")
                if name in (program, child.cmdline()[-1]):
                    return child
        return None

    def node_process(self):
        return (
            psutil.Process(self.namespace.cluster.processes["node-1"].pid)
            if self.namespace
            else self.process("node")
        )

    def kill(self, name):
        """Kill a process, and wait until the supervisor has started another."""
        old = self.process(name)
        old.kill()
        eventually(lambda: self.process(name) not in (None, old))

    @contextmanager
    def frozen(self, *names):
        processes = list(map(self.process, names))
        for process in processes:
            process.suspend()
        try:
            yield
        finally:
            for process in processes:
                with suppress(psutil.NoSuchProcess):
                    process.resume()

    @contextmanager
    def supervisor_frozen(self):
        """Suspend the supervisor, so that it restarts no process."""
        psutil.Process(self.up.pid).suspend()
        try:
            yield
        finally:
            psutil.Process(self.up.pid).resume()
