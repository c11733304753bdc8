"""`kimo up`, which runs the whole of Kimo on this machine."""

import http.client
import json
import signal
import sys
import time
from contextlib import closing, suppress
from dataclasses import replace

from environments.runtime.local.workloads import LocalWorkloads
from environments.runtime.spec import MAX_GRACE_S
from environments.runtime.workloads import RuntimeUnavailable
from kimo import config
from kimo.config import billing, name_servers, operating
from kimo.core.child_processes import PidRegistry
from kimo.core.observability import logs
from kimo.core.storage.disk import Disk
from kimo.stack import ballast, programs, servers
from kimo.stack.home import Home
from kimo.stack.ports import require_free_port
from kimo.stack.supervisor import STOP_TIMEOUT_S, SupervisedService, Supervisor

KIMO = (sys.executable, "-m", "kimo")
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
PROCESSES = ("worker", "courier", "porter", "beat", "watcher", "web", "gateway")
READY_TIMEOUT_S = 45
POLL_S = 0.5


class StopRequested(BaseException):
    """A signal has asked `kimo up` to stop."""


def up(*, restored: bool = False, last_invoice: int = 0) -> None:
    """Start the servers and Kimo's processes, print how to log in, and supervise all until a stop signal.

    With `restored`, the database is first adapted to having been restored from a backup.
    """
    logs.configure("up", operating.logging())
    home, is_local = config.home(), config.runtime() == "local"
    ballast.adjust(disk := config.disk())  # First, since even the lock needs some room.
    with (
        home.locked("up"),
        suppress(StopRequested),
        Supervisor(PidRegistry(home.folder("pids"))) as supervisor,
    ):
        require_free_port(*config.bind())
        for signum in STOP_SIGNALS:
            if signum != signal.SIGHUP or signal.getsignal(signum) != signal.SIG_IGN:  # As nohup leaves it.
                signal.signal(signum, _handle_stop_signal)
        print(f"Starting Kimo, with its data in {home.path}", file=sys.stderr)
        _prepare_node(is_local)
        if not config.text("KIMO_REDIS_URL"):
            servers.start_redis(supervisor, home)
        if not config.text("KIMO_DATABASE_URL"):
            servers.start_postgres(supervisor, home)
        summary = json.loads(
            supervisor.run_once(SupervisedService("setup", [*KIMO, "manage", "setup", "--json"]))
        )
        try:
            supervisor.start(_node_service() if is_local else _kimo_service("meter"))
            if restored:
                command = [*KIMO, "manage", "restored", f"--last-invoice={last_invoice}"]
                print(
                    supervisor.run_once(SupervisedService("restored", command)).decode(), end="", flush=True
                )
            has_filter = not is_local and name_servers.egress_address()
            supervisor.start(*map(_kimo_service, [*PROCESSES, *(["egress"] if has_filter else [])]))
            is_ready = supervisor.wait_until(lambda: not _unready_parts(), READY_TIMEOUT_S)
            summary |= _describe_machine(home, disk) if is_local else {}
            status = "ready" if is_ready else f"still waiting for: {', '.join(_unready_parts())}"
            print(f"\nKimo is {status}.")
        finally:
            _print_summary(summary)  # Whatever happens: the secrets cannot be shown again.
        while True:
            ballast.adjust(disk)
            time.sleep(POLL_S)
            supervisor.restart_exited()


def _prepare_node(is_local: bool) -> None:
    """Validate the meter's and node's settings and fetch their tools, so they do not fail in a loop."""
    billing.meter_interval_s()
    billing.meter_destination()
    if is_local:
        config.local_ports()
        config.isolation_is_optional()
        if sys.platform == "linux":
            programs.container_tools()
            programs.builtin_image_tools()


def _kimo_service(name: str) -> SupervisedService:
    return SupervisedService(name, [*KIMO, "serve", name])


def _node_service() -> SupervisedService:
    """Return the local node's service, whose stop timeout allows for each pod's grace period."""
    return replace(_kimo_service("node"), stop_timeout_s=MAX_GRACE_S + STOP_TIMEOUT_S)


def _describe_machine(home: Home, disk: Disk) -> dict[str, str]:
    """Return the lines on the isolation that is in force, and on the disk if it is nearly full."""
    summary = {"Disk": disk.describe_shortage()}
    with suppress(RuntimeUnavailable):
        summary["Isolation"] = LocalWorkloads(home.node_socket).isolation().summary
    return {label: line for label, line in summary.items() if line}


def _handle_stop_signal(*_: object) -> None:
    """Handle a stop signal: ignore further ones, so that the shutdown can finish, and raise StopRequested."""
    for signum in STOP_SIGNALS:
        signal.signal(signum, signal.SIG_IGN)
    raise StopRequested


def _unready_parts() -> list[str]:
    """Return the names of the parts that /readyz says are down, apart from the disk."""
    host, port = config.bind()
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    try:
        with closing(http.client.HTTPConnection(host, port, timeout=5)) as connection:
            connection.request("GET", "/readyz")
            checks = json.load(connection.getresponse())
    except (OSError, ValueError, http.client.HTTPException):
        return ["gateway"]
    if "error" in checks:
        return ["web"]
    return [name.replace("_", " ") for name, works in checks.items() if not works and name != "disk"]


def _print_summary(summary: dict[str, str]) -> None:
    """Print the labelled lines of the start-up summary, and advice on the password and the key."""
    lines = [f"  {label + ':':<10} {value}" for label, value in summary.items()]
    if "API key" in summary:
        advice = "Keep the password and the key: they are shown this once."
    else:
        advice = "For a new password or key: `kimo manage changepassword admin`, `kimo manage createkey`."
    print("", *lines, "", advice, "Ctrl-C stops everything.", sep="\n", flush=True)
