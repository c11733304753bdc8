"""Starts child processes, restarts any that dies, and leaves none behind."""

import logging
import signal
import subprocess
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from kimo.core.child_processes import PidRegistry, die_with_parent, signal_group

POLL_S = 0.1
BACKOFF_S = (0, 0.5, 1, 2, 5)
STABLE_AFTER_S = 10
STOP_TIMEOUT_S = 10

log = logging.getLogger(__name__)


@dataclass
class SupervisedService:
    name: str
    command: Sequence[Any]
    stop_signal: signal.Signals = signal.SIGTERM
    options: dict[str, Any] = field(default_factory=dict)
    """Keyword arguments for Popen."""
    before_start: Callable[[], None] = lambda: None
    stop_timeout_s: float = STOP_TIMEOUT_S


@dataclass
class Child:
    service: SupervisedService
    process: subprocess.Popen[bytes] | None = None
    started_at: float = 0
    crashes: int = 0
    restart_at: float = 0


class Supervisor:
    def __init__(self, registry: PidRegistry) -> None:
        self.registry = registry
        self.groups: list[list[Child]] = []

    def __enter__(self) -> "Supervisor":
        self.registry.kill_leftovers()
        return self

    def __exit__(self, *exception: object) -> None:
        """Stop the groups in reverse order of starting, and kill any child that outlasts its timeout."""
        for group in reversed(self.groups):
            running = [(child, child.process) for child in group if child.process]
            for child, process in running:
                process.send_signal(child.service.stop_signal)
            started_at = time.monotonic()
            for child, process in running:
                while process.poll() is None and time.monotonic() - started_at < child.service.stop_timeout_s:
                    time.sleep(0.02)
                self._reap(child, process)

    def start(self, *services: SupervisedService) -> None:
        """Start the services as one group, whose members are later stopped together."""
        self.groups.append([Child(service) for service in services])
        self.restart_exited()

    def run_once(self, service: SupervisedService) -> bytes:
        """Run the service to its end and return its standard output. Exits if it fails."""
        child = Child(service)
        process = self._spawn(child, stdout=subprocess.PIPE)
        try:
            output, _ = process.communicate()
        finally:
            self._reap(child, process)
        if process.returncode:
            raise SystemExit(f"Kimo cannot start: {service.name} failed, as shown above.")
        return output

    def wait_until(self, is_done: Callable[[], bool], timeout_s: float) -> bool:
        """Poll `is_done`, restarting children meanwhile. Returns False if the timeout passes first."""
        deadline = time.monotonic() + timeout_s
        while not is_done():
            if time.monotonic() > deadline:
                return False
            time.sleep(POLL_S)
            self.restart_exited()
        return True

    def restart_exited(self) -> None:
        """Reap the children that have exited, and start each one that is down once its back-off is over."""
        now = time.monotonic()
        for child in (child for group in self.groups for child in group):
            if child.process and (code := child.process.poll()) is not None:
                log.warning("%s ended with code %s. Restarting it.", child.service.name, code)
                self._reap(child, child.process)
                child.crashes = child.crashes + 1 if now - child.started_at < STABLE_AFTER_S else 0
                child.restart_at = now + BACKOFF_S[min(child.crashes, len(BACKOFF_S) - 1)]
            if not child.process and now >= child.restart_at:
                self._spawn(child)

    def _spawn(self, child: Child, **options: Any) -> subprocess.Popen[bytes]:
        """Start the child's process in a session of its own, and record its pid."""
        service = child.service
        service.before_start()
        child.started_at = time.monotonic()
        child.process = subprocess.Popen(
            service.command,
            stdin=subprocess.DEVNULL,
            start_new_session=True,  # Ctrl-C reaches only the supervisor, which stops them in order.
            preexec_fn=die_with_parent(service.stop_signal),
            **{**options, **service.options},
        )
        self.registry.add(child.process.pid)
        return child.process

    def _reap(self, child: Child, process: subprocess.Popen[bytes]) -> None:
        """Kill what is left of the child's process group, wait for the child, and forget its pid."""
        signal_group(process.pid, signal.SIGKILL)
        process.wait()
        self.registry.remove(process.pid)
        child.process = None
