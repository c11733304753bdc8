"""One pod on the local node: runs its command, restarts it, probes it and ends it."""

import asyncio
import itertools
import shutil
import signal
import socket
import uuid
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import psutil
from msgspec.structs import replace

from environments.runtime.local import probes
from environments.runtime.local.output import Output
from environments.runtime.local.sandbox import PATH, Bind, Sandbox
from environments.runtime.pod import Phase, Pod
from environments.runtime.spec import FILES_FOLDER, FILES_VARIABLE, PodSpec, Probe, port_variables
from kimo.core.orphans import Ledger, signal_group

LOOPBACK = "127.0.0.1"
BACKOFF_S = (0, 1, 2, 5, 10, 30)
STABLE_AFTER_S = 60


@dataclass(frozen=True)
class Machine:
    """What the node lends to each pod."""

    sandbox: Sandbox
    store: Path
    scratch: Path
    ledger: Ledger
    report: Callable[[Pod], None]


class LocalPod:
    def __init__(self, spec: PodSpec, ports: dict[str, int], machine: Machine) -> None:
        self.spec, self.ports, self.machine = spec, ports, machine
        self.status = Pod(ref=spec.ref, uid=str(uuid.uuid4()), created_at=datetime.now(UTC), shares_ip=True)
        self.output = Output()
        self.pid: int | None = None
        self._deleted = asyncio.Event()
        self._killed_for_memory = False

    async def live(self) -> None:
        """Returns once the pod has been deleted and its processes have ended."""
        files = self.machine.scratch / self.status.uid
        try:
            if shortage := self._shortage():
                self._update(reason="Unschedulable", message=shortage)
            else:
                self._update(node=socket.gethostname(), ip=LOOPBACK, ports=self.ports)
                await self._supervise(self._prepare(files))
        except OSError as error:
            self._update(phase=Phase.FAILED, ready=False, reason="CreateContainerError", message=str(error))
        await self._deleted.wait()
        shutil.rmtree(files, ignore_errors=True)

    def delete(self, *, force: bool) -> None:
        if force:
            self._signal(signal.SIGKILL)
        if not self._deleted.is_set():
            self._update(terminating_since=datetime.now(UTC), ready=False)
            self._deleted.set()

    def kill_for_memory(self) -> None:
        self._killed_for_memory = True
        self._signal(signal.SIGKILL)

    def _shortage(self) -> str:
        cpus, memory_mib = psutil.cpu_count() or 1, psutil.virtual_memory().total // 2**20
        if self.spec.limits.cpu > cpus:
            return f"Insufficient cpu: it needs {self.spec.limits.cpu:g}, and this machine has {cpus}"
        if self.spec.limits.memory_mib > memory_mib:
            return f"Insufficient memory: it needs {self.spec.limits.memory_mib} MiB of {memory_mib}"
        return ""

    def _prepare(self, files: Path) -> list[Bind]:
        binds = [
            Bind(m.variable, self.machine.store / m.path, m.folder, m.read_only) for m in self.spec.mounts
        ]
        if self.spec.files:
            files.mkdir()
            self.machine.sandbox.hand_over(files)
            for name, content in self.spec.files.items():
                (files / name).write_bytes(content)
                self.machine.sandbox.hand_over(files / name)
            binds.append(Bind(FILES_VARIABLE, files, FILES_FOLDER, read_only=True))
        return binds

    async def _supervise(self, binds: list[Bind]) -> None:
        clock, crashes = asyncio.get_running_loop().time, 0
        for restarts in itertools.count():
            if self._deleted.is_set():
                return
            began, self._killed_for_memory = clock(), False
            code = await self._run(binds, restarts)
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

    async def _run(self, binds: list[Bind], restarts: int) -> int:
        spec, sandbox = self.spec, self.machine.sandbox
        env = {"HOST": LOOPBACK, **spec.env, **(spec.secret_env or {}), **port_variables(self.ports)}
        with self.output.pipe() as output:
            process = await asyncio.create_subprocess_exec(
                *sandbox.shell(binds, spec.limits.disk_mib),
                stdin=asyncio.subprocess.PIPE,
                stdout=output,
                stderr=output,
                env={"PATH": PATH},
                start_new_session=True,
            )
        assert process.stdin
        self.pid = process.pid
        self.machine.ledger.add(process.pid)
        process.stdin.write(sandbox.script(spec.command, env, binds))
        process.stdin.close()
        self._update(phase=Phase.RUNNING, reason="", restarts=restarts, ready=spec.restart and not spec.probe)
        chores = [asyncio.create_task(self._stop_when_deleted())]
        if spec.probe:
            chores.append(asyncio.create_task(self._probe(spec.probe)))
        code = await process.wait()
        signal_group(process.pid, signal.SIGKILL)  # With no pid namespace, children outlive the command.
        self.machine.ledger.remove(process.pid)
        self.pid = None
        for chore in chores:
            chore.cancel()
        await self.output.settle()
        return code if code >= 0 else 128 - code

    async def _probe(self, probe: Probe) -> None:
        failures, pause = 0, 0.01
        while not self._deleted.is_set():
            passed = await probes.passes(LOOPBACK, self.ports[probe.port], probe.path)
            failures = 0 if passed else failures + 1
            if (passed or failures >= probe.failure_threshold) and not self._deleted.is_set():
                self._update(ready=passed)
            # Someone is waiting for a new pod, so its first probes come quickly.
            pause = probe.period_s if passed else min(pause * 1.1, probe.period_s)
            await asyncio.sleep(pause)

    async def _stop_when_deleted(self) -> None:
        await self._deleted.wait()
        deadline = asyncio.get_running_loop().time() + self.spec.grace_s
        while not self._signal(signal.SIGTERM):  # Bubblewrap may not have started the command yet.
            await asyncio.sleep(0.02)
        await asyncio.sleep(deadline - asyncio.get_running_loop().time())
        self._signal(signal.SIGKILL)

    def _signal(self, signum: signal.Signals) -> bool:
        """Signal each process by its id, and say whether there was any."""
        tree = []
        with suppress(psutil.Error):
            if self.pid:
                tree = [root := psutil.Process(self.pid), *root.children(recursive=True)]
        if self.machine.sandbox.bwrap and signum == signal.SIGTERM:
            tree = tree[2:]  # Bubblewrap's own two would take the command down without its grace.
        for process in tree:
            with suppress(psutil.Error):
                process.send_signal(signum)
        return bool(tree)

    def _update(self, **changes: Any) -> None:
        if (status := replace(self.status, **changes)) != self.status:
            self.status = status
            self.machine.report(status)
