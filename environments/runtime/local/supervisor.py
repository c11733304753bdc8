"""Runs, restarts, probes and stops one command of a local pod."""

import asyncio
import itertools
import os
import signal
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from environments.runtime.local import probes, process_trees
from environments.runtime.local.engine import Bind, RunningContainer, Sandbox
from environments.runtime.local.log_buffer import LogBuffer
from environments.runtime.pod import Phase
from environments.runtime.spec import MAIN, PodSpec, Probe, ProgramSpec
from environments.runtime.workloads import ExecResult

BACKOFF_S = (0, 1, 2, 5, 10, 30)
STABLE_AFTER_S = 60
START_ERROR_CODE = 128
# A command that fails this soon after one of its processes was killed for memory counts as OOMKilled.
OOM_WINDOW_S = 3


class ContainerSupervisor:
    def __init__(
        self,
        spec: PodSpec,
        program: ProgramSpec,
        sandbox: Sandbox,
        stopping: asyncio.Event,
        on_change: Callable[[], None],
    ) -> None:
        self.spec, self.program, self._sandbox = spec, program, sandbox
        self._stopping, self._on_change = stopping, on_change
        self.status: dict[str, Any] = {"service": program.name}
        """The fields of a Pod that are about one container."""
        self.log = LogBuffer()
        self.container: RunningContainer | None = None
        self.unlinked_memory_bytes = 0
        """The size of the container's unlinked files in memory, when the disks were last measured."""
        self.memory_events: Path | None = None
        """A file in the format of a cgroup's memory.events, from which the guest learns of each kill."""
        self._memory_kills, self._killed_for_memory_at = 0, -float("inf")
        self._stopped: list[psutil.Process] = []

    async def supervise(self, binds: list[Bind]) -> None:
        """Run the command, and restart it with back-off if the spec says so, until the pod stops."""
        clock, crashes = asyncio.get_running_loop().time, 0
        for restarts in itertools.count():
            if self._stopping.is_set():
                return
            began, self._killed_for_memory_at, start_error = clock(), -float("inf"), ""
            try:
                code = await self._run(binds, restarts)
            except OSError as error:
                code, start_error = START_ERROR_CODE, str(error)
            is_oom = bool(code) and time.monotonic() - self._killed_for_memory_at < OOM_WINDOW_S
            reason = ("OOMKilled" if is_oom else "Error") if code else "Completed"
            status: dict[str, Any] = {"ready": False, "exit_code": code, "out_of_memory": is_oom}
            status |= {"start_error": start_error, "restarts": restarts}
            if not self.spec.restart:
                self._update(phase=Phase.FAILED if code else Phase.SUCCEEDED, reason=reason, **status)
                return
            crashes = 0 if clock() - began > STABLE_AFTER_S else crashes
            delay, crashes = BACKOFF_S[min(crashes, len(BACKOFF_S) - 1)], crashes + 1
            self._update(reason="CrashLoopBackOff" if delay else reason, **status)
            with suppress(TimeoutError):
                async with asyncio.timeout(delay):
                    await self._stopping.wait()

    async def execute(self, command: Sequence[str], line: str) -> ExecResult | None:
        """Run a command in the container. Return None if none runs, exec is not allowed, or it times out."""
        if self.container and (self.spec.allows_exec or self.spec.allows_debugging):
            return await self.container.execute(command, line)
        return None

    def processes(self) -> list[psutil.Process]:
        return container.processes() if (container := self.container) else []

    def freeze(self) -> None:
        """Send SIGSTOP to the container's processes, until none is left that could undo it."""
        while new := [
            p for p in self.processes() if p not in self._stopped and process_trees.is_unstopped(p)
        ]:
            process_trees.send_signal(signal.SIGSTOP, new)
            self._stopped += new

    def thaw(self) -> None:
        """Send SIGCONT to the processes that `freeze` stopped, children first."""
        process_trees.send_signal(signal.SIGCONT, reversed(self._stopped))
        self._stopped = []

    def kill_for_memory(self, victims: list[psutil.Process]) -> None:
        """Count an out-of-memory kill, and kill these processes, or with none, the whole container."""
        self._memory_kills, self._killed_for_memory_at = self._memory_kills + 1, time.monotonic()
        self.unlinked_memory_bytes = 0  # It may have been the victims', and is measured again soon.
        if self.memory_events:
            # In place, so that a reader never finds it empty. The line only ever gets longer.
            with suppress(OSError), self.memory_events.open("r+") as file:
                file.write(f"oom_kill {self._memory_kills}\n")
        if victims:
            process_trees.send_signal(signal.SIGKILL, victims)
        else:
            self.kill()

    def kill(self) -> None:
        if self.container:
            self.container.kill()

    async def _run(self, binds: list[Bind], restarts: int) -> int:
        """Run the command once, with its readiness probe, and return its exit code. Raises OSError."""
        with self.log.pipe() as output:
            async with self._sandbox.run(self.program, binds, output) as container:
                if self._sandbox.warning:
                    os.write(output, f"kimo: {self._sandbox.warning}\n".encode())
                self.container, self.unlinked_memory_bytes = container, 0
                is_ready = self.spec.ref.role == MAIN and not self.program.probe
                self._update(phase=Phase.RUNNING, reason="", restarts=restarts, ready=is_ready)
                tasks = [asyncio.create_task(self._stop_with_pod(container))]
                if self.program.probe:
                    tasks.append(asyncio.create_task(self._probe(self.program.probe)))
                try:
                    code = await container.wait()
                    if self._stopping.is_set():  # Without containers, its other processes may still run.
                        await tasks[0]
                finally:
                    self.container = None
                    for task in tasks:
                        task.cancel()
        await self.log.wait_for_eof()
        return code

    async def _probe(self, probe: Probe) -> None:
        """Repeat the readiness probe and keep `ready` up to date, until the pod stops."""
        failures, pause = 0, 0.01
        while not self._stopping.is_set():
            port = probe.port_number(self._sandbox.inner_ports)
            passed = await probes.passes(self._sandbox, port, probe.path)
            failures = 0 if passed else failures + 1
            if passed or failures >= probe.failure_threshold:
                self._update(ready=passed)
            # Someone is waiting for a new pod, so its first probes come quickly.
            pause = probe.period_s if passed else min(pause * 1.1, probe.period_s)
            await asyncio.sleep(pause)

    async def _stop_with_pod(self, container: RunningContainer) -> None:
        """Wait until the pod stops, then ask the container to stop, and kill it after the grace period."""
        await self._stopping.wait()
        with suppress(TimeoutError):
            async with asyncio.timeout(self.spec.grace_s):
                await container.stop()
                await container.wait()
        container.kill()

    def _update(self, **changes: Any) -> None:
        """Change fields of the container's status, and call `on_change` if any differs."""
        if self.status != self.status | changes:
            self.status |= changes
            self._on_change()
