"""One command of a local pod: runs it, restarts it, probes it and ends it."""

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

from environments.runtime.local import probes, trees
from environments.runtime.local.engine import Bind, Container, Sandbox
from environments.runtime.local.output import Output
from environments.runtime.pod import Phase
from environments.runtime.spec import MAIN, PodSpec, Probe, Service
from environments.runtime.workloads import Outcome

BACKOFF_S = (0, 1, 2, 5, 10, 30)
STABLE_AFTER_S = 60
NOT_STARTED = 128
# A command that fails this soon after one of its processes was killed for memory has failed for that.
BLAMES_MEMORY_FOR_S = 3


class Process:
    def __init__(
        self,
        spec: PodSpec,
        program: Service,
        sandbox: Sandbox,
        deleted: asyncio.Event,
        on_change: Callable[[], None],
    ) -> None:
        self.spec, self.program, self._sandbox = spec, program, sandbox
        self._deleted, self._on_change = deleted, on_change
        self.status: dict[str, Any] = {"service": program.name}
        """The fields of a Pod that are about one container."""
        self.output = Output()
        self.container: Container | None = None
        self.unlinked_memory_bytes = 0
        """What its memory files with no name held when the disks were last measured."""
        self.memory_events: Path | None = None
        """A file in the format of a cgroup's memory.events, from which the guest learns of each kill."""
        self._memory_kills, self._killed_for_memory_at = 0, -float("inf")
        self._stopped: list[psutil.Process] = []

    async def supervise(self, binds: list[Bind]) -> None:
        """Run the command, again and again if the spec says so, until the pod is deleted."""
        clock, crashes = asyncio.get_running_loop().time, 0
        for restarts in itertools.count():
            if self._deleted.is_set():
                return
            began, self._killed_for_memory_at, start_error = clock(), -float("inf"), ""
            try:
                code = await self._run(binds, restarts)
            except OSError as error:
                code, start_error = NOT_STARTED, str(error)
            is_oom = bool(code) and time.monotonic() - self._killed_for_memory_at < BLAMES_MEMORY_FOR_S
            reason = "OOMKilled" if is_oom else "Error" if code else "Completed"
            ending: dict[str, Any] = {"ready": False, "exit_code": code, "out_of_memory": is_oom}
            ending |= {"start_error": start_error, "restarts": restarts}
            if not self.spec.restart:
                self._update(phase=Phase.FAILED if code else Phase.SUCCEEDED, reason=reason, **ending)
                return
            crashes = 0 if clock() - began > STABLE_AFTER_S else crashes
            delay, crashes = BACKOFF_S[min(crashes, len(BACKOFF_S) - 1)], crashes + 1
            self._update(reason="CrashLoopBackOff" if delay else reason, **ending)
            with suppress(TimeoutError):
                async with asyncio.timeout(delay):
                    await self._deleted.wait()

    async def execute(self, command: Sequence[str], line: str) -> Outcome | None:
        """Run a command beside this one. Returns None if this one is not running, or for a timeout."""
        return (
            await self.container.execute(command, line) if self.container and self.spec.allows_exec else None
        )

    def processes(self) -> list[psutil.Process]:
        return container.processes() if (container := self.container) else []

    def freeze(self) -> None:
        """Stop every process from outside, so that none is left that could undo it."""
        while awake := [
            each for each in self.processes() if each not in self._stopped and trees.is_awake(each)
        ]:
            trees.send(signal.SIGSTOP, awake)
            self._stopped += awake

    def thaw(self) -> None:
        trees.send(signal.SIGCONT, reversed(self._stopped))
        self._stopped = []

    def kill_for_memory(self, victims: list[psutil.Process]) -> None:
        """Kill these processes, or with none, the whole container."""
        self._memory_kills, self._killed_for_memory_at = self._memory_kills + 1, time.monotonic()
        self.unlinked_memory_bytes = 0  # It may have been theirs, and is measured again soon.
        if self.memory_events:
            # In place, so that a reader never finds it empty. The line only ever gets longer.
            with suppress(OSError), self.memory_events.open("r+") as file:
                file.write(f"oom_kill {self._memory_kills}\n")
        trees.send(signal.SIGKILL, victims) if victims else self.kill()

    def kill(self) -> None:
        if self.container:
            self.container.kill()

    async def _run(self, binds: list[Bind], restarts: int) -> int:
        """Run the command once, and return its exit code."""
        with self.output.pipe() as output:
            async with self._sandbox.run(self.program, binds, output) as container:
                if self._sandbox.warning:
                    os.write(output, f"kimo: {self._sandbox.warning}\n".encode())
                self.container, self.unlinked_memory_bytes = container, 0
                is_ready = self.spec.ref.role == MAIN and not self.program.probe
                self._update(phase=Phase.RUNNING, reason="", restarts=restarts, ready=is_ready)
                chores = [asyncio.create_task(self._stop_when_deleted(container))]
                if self.program.probe:
                    chores.append(asyncio.create_task(self._probe(self.program.probe)))
                try:
                    code = await container.wait()
                    if self._deleted.is_set():  # Without containers, its other processes may still run.
                        await chores[0]
                finally:
                    self.container = None
                    for chore in chores:
                        chore.cancel()
        await self.output.settle()
        return code

    async def _probe(self, probe: Probe) -> None:
        failures, pause = 0, 0.01
        while not self._deleted.is_set():
            passed = await probes.passes(self._sandbox, probe.number(self._sandbox.inner_ports), probe.path)
            failures = 0 if passed else failures + 1
            if passed or failures >= probe.failure_threshold:
                self._update(ready=passed)
            # Someone is waiting for a new pod, so its first probes come quickly.
            pause = probe.period_s if passed else min(pause * 1.1, probe.period_s)
            await asyncio.sleep(pause)

    async def _stop_when_deleted(self, container: Container) -> None:
        await self._deleted.wait()
        with suppress(TimeoutError):
            async with asyncio.timeout(self.spec.grace_s):
                await container.stop()
                await container.wait()
        container.kill()

    def _update(self, **changes: Any) -> None:
        if self.status != self.status | changes:
            self.status |= changes
            self._on_change()
