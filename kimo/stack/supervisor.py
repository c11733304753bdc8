"""Starts child processes, restarts any that dies, and leaves none behind."""

import logging
import signal
import subprocess
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from kimo.core.child_processes import Ledger, die_with_parent, signal_group

POLL_S = 0.1
BACKOFF_S = (0, 0.5, 1, 2, 5)
STABLE_AFTER_S = 10
PATIENCE_S = 10

log = logging.getLogger(__name__)


@dataclass
class Service:
    name: str
    command: Sequence[Any]
    stop_signal: signal.Signals = signal.SIGTERM
    options: dict[str, Any] = field(default_factory=dict)
    """For Popen."""
    before_start: Callable[[], None] = lambda: None
    stop_timeout_s: float = PATIENCE_S


@dataclass
class Child:
    service: Service
    process: subprocess.Popen[bytes] | None = None
    started_at: float = 0
    crashes: int = 0
    restart_at: float = 0


class Supervisor:
    def __init__(self, ledger: Ledger) -> None:
        self.ledger = ledger
        self.groups: list[list[Child]] = []

    def __enter__(self) -> "Supervisor":
        self.ledger.end_leftovers()
        return self

    def __exit__(self, *exception: object) -> None:
        """The last to start are the first to stop, so that none loses what it depends on."""
        for group in reversed(self.groups):
            running = [(child, child.process) for child in group if child.process]
            for child, process in running:
                process.send_signal(child.service.stop_signal)
            began = time.monotonic()
            for child, process in running:
                while process.poll() is None and time.monotonic() - began < child.service.stop_timeout_s:
                    time.sleep(0.02)
                self._bury(child, process)

    def start(self, *services: Service) -> None:
        self.groups.append([Child(service) for service in services])
        self.tend()

    def run_once(self, service: Service) -> bytes:
        """Run a step to its end, and return what it printed."""
        child = Child(service)
        process = self._spawn(child, stdout=subprocess.PIPE)
        try:
            output, _ = process.communicate()
        finally:
            self._bury(child, process)
        if process.returncode:
            raise SystemExit(f"Kimo cannot start: {service.name} failed, as shown above.")
        return output

    def wait_until(self, is_done: Callable[[], bool], seconds: float, pause_s: float = POLL_S) -> bool:
        deadline = time.monotonic() + seconds
        while not is_done():
            if time.monotonic() > deadline:
                return False
            time.sleep(pause_s)
            self.tend()
        return True

    def tend(self) -> None:
        now = time.monotonic()
        for child in (child for group in self.groups for child in group):
            if child.process and (code := child.process.poll()) is not None:
                log.warning("%s ended with code %s. Restarting it.", child.service.name, code)
                self._bury(child, child.process)
                child.crashes = child.crashes + 1 if now - child.started_at < STABLE_AFTER_S else 0
                child.restart_at = now + BACKOFF_S[min(child.crashes, len(BACKOFF_S) - 1)]
            if not child.process and now >= child.restart_at:
                self._spawn(child)

    def _spawn(self, child: Child, **options: Any) -> subprocess.Popen[bytes]:
        service = child.service
        service.before_start()
        child.started_at = time.monotonic()
        child.process = subprocess.Popen(
            service.command,
            stdin=subprocess.DEVNULL,
            start_new_session=True,  # Ctrl-C reaches only the supervisor, which keeps the order.
            preexec_fn=die_with_parent(service.stop_signal),
            **{**options, **service.options},
        )
        self.ledger.add(child.process.pid)
        return child.process

    def _bury(self, child: Child, process: subprocess.Popen[bytes]) -> None:
        signal_group(process.pid, signal.SIGKILL)
        process.wait()
        self.ledger.remove(process.pid)
        child.process = None
