"""`kimo up`."""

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
from kimo.config import billing, operating
from kimo.core.child_processes import Ledger
from kimo.core.observability import logs
from kimo.core.storage.disk import Disk
from kimo.stack import ballast, programs, servers
from kimo.stack.checks import require_free_port
from kimo.stack.home import Home
from kimo.stack.supervisor import PATIENCE_S, Service, Supervisor

KIMO = (sys.executable, "-m", "kimo")
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
READY_S = 45
TEND_S = 0.5


class Stop(BaseException):
    pass


def up(*, restored: bool = False, last_invoice: int = 0) -> None:
    logs.begin("up", operating.logging())
    home, is_local = config.home(), config.runtime() == "local"
    ballast.adjust(disk := config.disk())  # First, since even the lock needs some room.
    with home.locked("up"), suppress(Stop), Supervisor(Ledger(home.folder("pids"))) as supervisor:
        require_free_port(*config.bind())
        for signum in STOP_SIGNALS:
            if signum != signal.SIGHUP or signal.getsignal(signum) != signal.SIG_IGN:  # As nohup leaves it.
                signal.signal(signum, _stop)
        print(f"Starting Kimo, with its data in {home.path}", file=sys.stderr)
        billing.meter_interval_s(), billing.meter_destination()
        if is_local:
            # A bad setting is named now, and not by a node that keeps exiting.
            config.local_ports(), config.isolation_is_optional()
            if sys.platform == "linux":
                programs.container_tools(), programs.builtin_image_tools()
        if not config.text("KIMO_REDIS_URL"):
            servers.start_redis(supervisor, home)
        if not config.text("KIMO_DATABASE_URL"):
            servers.start_postgres(supervisor, home)
        facts = json.loads(supervisor.run_once(Service("setup", [*KIMO, "manage", "setup", "--json"])))
        try:
            supervisor.start(_node() if is_local else _process("meter"))
            if restored:
                command = [*KIMO, "manage", "restored", f"--last-invoice={last_invoice}"]
                print(supervisor.run_once(Service("restored", command)).decode(), end="", flush=True)
            supervisor.start(
                *map(_process, ("worker", "courier", "porter", "beat", "watcher", "web", "gateway"))
            )
            is_ready = supervisor.wait_until(lambda: not _not_working(), READY_S)
            facts |= _describe_machine(home, disk) if is_local else {}
            print(
                "\nKimo is ready."
                if is_ready
                else f"\nKimo is still waiting for: {', '.join(_not_working())}."
            )
        finally:
            _show(facts)  # Whatever happens: the secrets cannot be shown again.
        while True:
            ballast.adjust(disk)
            time.sleep(TEND_S)
            supervisor.tend()


def _process(name: str) -> Service:
    return Service(name, [*KIMO, "serve", name])


def _node() -> Service:
    """Return the local node, which on its way out gives each pod its grace."""
    return replace(_process("node"), stop_timeout_s=MAX_GRACE_S + PATIENCE_S)


def _describe_machine(home: Home, disk: Disk) -> dict[str, str]:
    """Return the lines on the isolation that is in force, and on the disk if it is nearly full."""
    facts = {"Disk": disk.shortage()}
    with suppress(RuntimeUnavailable):
        facts["Isolation"] = LocalWorkloads(home.node_socket).isolation().summary
    return {label: line for label, line in facts.items() if line}


def _stop(*_: object) -> None:
    for signum in STOP_SIGNALS:
        signal.signal(signum, signal.SIG_IGN)
    raise Stop


def _not_working() -> list[str]:
    host, port = config.bind()
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    try:
        with closing(http.client.HTTPConnection(host, port, timeout=5)) as connection:
            connection.request("GET", "/readyz")
            checks = json.load(connection.getresponse())
    except (OSError, ValueError, http.client.HTTPException):
        return ["gateway"]
    return (
        ["web"]
        if "error" in checks
        else [name.replace("_", " ") for name, works in checks.items() if not works and name != "disk"]
    )


def _show(facts: dict[str, str]) -> None:
    lines = [f"  {label + ':':<10} {value}" for label, value in facts.items()]
    if "API key" in facts:
        advice = "Keep the password and the key: they are shown this once."
    else:
        advice = "For a new password or key: `kimo manage changepassword admin`, `kimo manage createkey`."
    print("", *lines, "", advice, "Ctrl-C stops everything.", sep="\n", flush=True)
