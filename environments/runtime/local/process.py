"""One command of a local pod: runs it, restarts it, probes it and ends it."""

import asyncio
import itertools
import secrets
import signal
import socket
from collections.abc import Callable, Sequence
from contextlib import suppress
from signal import Signals
from typing import Any

import psutil

from environments.runtime.local import probes
from environments.runtime.local.images import Image
from environments.runtime.local.machine import Machine
from environments.runtime.local.output import Output
from environments.runtime.local.sandbox import PATH, Bind
from environments.runtime.local.shell import LEAVE_BEHIND, Shell
from environments.runtime.local.trees import is_awake, is_named, marked, send, tree_of
from environments.runtime.pod import Phase
from environments.runtime.spec import MAIN, PodSpec, Probe, Service
from environments.runtime.workloads import Outcome
from kimo.core.orphans import signal_group

LOOPBACK = "127.0.0.1"
BACKOFF_S = (0, 1, 2, 5, 10, 30)
STABLE_AFTER_S = 60
MARK = "KIMO_POD"
NO_COMMAND = ("/bin/sh", "-c", "echo Neither the template nor its image has a command >&2; exit 127")


class Process:
    def __init__(
        self,
        spec: PodSpec,
        program: Service,
        ports: dict[str, int],
        machine: Machine,
        deleted: asyncio.Event,
        on_change: Callable[[], None],
    ) -> None:
        self.spec, self.program, self.ports, self.machine = spec, program, ports, machine
        self._deleted, self._on_change = deleted, on_change
        self.status: dict[str, Any] = {"service": program.name}
        """The fields of a Pod that are about one container."""
        self.output = Output()
        self.image: Image | None = None
        self.pid: int | None = None
        self._killed_for_memory = False
        self._mark = secrets.token_hex(16)
        self._binds: list[Bind] = []
        self._shell: Shell | None = None
        self._stopped: list[psutil.Process] = []

    async def supervise(self, binds: list[Bind], host: str, ip: str) -> None:
        """The command is told to listen on `host`, and probed at `ip`."""
        self._binds, clock, crashes = binds, asyncio.get_running_loop().time, 0
        for restarts in itertools.count():
            if self._deleted.is_set():
                return
            began, self._killed_for_memory = clock(), False
            code = await self._run(host, ip, restarts)
            reason = "OOMKilled" if self._killed_for_memory else "Error" if code else "Completed"
            ending = {"ready": False, "exit_code": code, "out_of_memory": self._killed_for_memory}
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
        words = [self.machine.sandbox.locate(word, self._binds) for word in command]
        return await self._shell.execute(words, line) if self._shell else None

    def freeze(self) -> None:
        """From outside, so that nothing in it is left to undo this."""
        while awake := [each for each in self._tree() if each not in self._stopped and is_awake(each)]:
            send(signal.SIGSTOP, awake)
            self._stopped += awake

    def thaw(self) -> None:
        send(signal.SIGCONT, reversed(self._stopped))
        self._stopped = []

    def kill_for_memory(self) -> None:
        self._killed_for_memory = True
        self.signal(signal.SIGKILL)

    def signal(self, signum: Signals) -> bool:
        """Signal each process by its id, and say whether there was any."""
        tree = self._tree()
        if self.machine.sandbox.bwrap and signum == signal.SIGTERM:
            # Bubblewrap's own would take the command down without its grace.
            tree = [each for each in tree[2:] if not is_named(each, "bwrap")]
        send(signum, tree)
        return bool(tree)

    def _tree(self) -> list[psutil.Process]:
        tree = tree_of(self.pid) if self.pid else []
        return tree if self.machine.sandbox.bwrap else list(dict.fromkeys(tree + marked(MARK, self._mark)))

    async def _run(self, host: str, ip: str, restarts: int) -> int:
        spec, program, sandbox, binds = self.spec, self.program, self.machine.sandbox, self._binds
        ours, theirs = socket.socketpair()
        shell, allows_exec = await Shell.on(ours), spec.allows_exec and not program.name
        image = self.image
        env = {**(image.env if image else {}), "HOST": host, **program.env, **(spec.secret_env or {})}
        env |= spec.port_variables(program, self.ports) | ({} if sandbox.bwrap else {MARK: self._mark})
        with theirs, self.output.pipe() as output:
            process = await asyncio.create_subprocess_exec(
                *sandbox.shell(
                    binds,
                    spec.limits.disk_mib,
                    spec.user,
                    spec.capabilities,
                    root=image.root if image else None,
                    is_builder=spec.is_builder,
                ),
                stdin=theirs.fileno(),
                stdout=output,
                stderr=output,
                env={"PATH": PATH},
                start_new_session=True,
            )
        self.pid, self._shell = process.pid, shell if allows_exec else None
        self.machine.ledger.add(process.pid)
        command, folder = program.command, ""
        if image and not command:
            command = image.command
            folder = "" if spec.starts_at_home(program) else image.config.working_dir or "/"
        before = LEAVE_BEHIND if allows_exec else ":"
        shell.writer.write(sandbox.script(command or NO_COMMAND, env, binds, spec.paths, before, folder))
        if not allows_exec:
            shell.writer.close()
        is_ready = spec.ref.role == MAIN and not program.probe
        self._update(phase=Phase.RUNNING, reason="", restarts=restarts, ready=is_ready)
        chores = [asyncio.create_task(self._stop_when_deleted())]
        if program.probe:
            chores.append(asyncio.create_task(self._probe(program.probe, ip)))
        try:
            code = await process.wait()
        finally:
            signal_group(process.pid, signal.SIGKILL)  # With no pid namespace, children outlive the command.
            self.machine.ledger.remove(process.pid)
            self.pid = self._shell = None
            self.signal(signal.SIGKILL)
            shell.writer.close()
            for chore in chores:
                chore.cancel()
        await self.output.settle()
        return code if code >= 0 else 128 - code

    async def _probe(self, probe: Probe, ip: str) -> None:
        failures, pause = 0, 0.01
        while not self._deleted.is_set():
            passed = await probes.passes(ip, probe.number(self.ports), probe.path)
            failures = 0 if passed else failures + 1
            if passed or failures >= probe.failure_threshold:
                self._update(ready=passed)
            # Someone is waiting for a new pod, so its first probes come quickly.
            pause = probe.period_s if passed else min(pause * 1.1, probe.period_s)
            await asyncio.sleep(pause)

    async def _stop_when_deleted(self) -> None:
        await self._deleted.wait()
        clock = asyncio.get_running_loop().time
        deadline = clock() + self.spec.grace_s
        # Bubblewrap may not have started the command yet.
        while clock() < deadline and not self.signal(signal.SIGTERM):
            await asyncio.sleep(0.02)
        await asyncio.sleep(deadline - clock())
        self.signal(signal.SIGKILL)

    def _update(self, **changes: Any) -> None:
        if self.status != self.status | changes:
            self.status |= changes
            self._on_change()
