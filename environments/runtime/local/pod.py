"""One pod on the local node: its folders, its processes, and what they add up to."""

import asyncio
import signal
import socket
import uuid
from collections.abc import Coroutine, Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from environments.runtime import seeds
from environments.runtime.local.disks import discard
from environments.runtime.local.images import CannotPull
from environments.runtime.local.machine import NAME, Machine
from environments.runtime.local.process import LOOPBACK, Process
from environments.runtime.local.sandbox import Bind, holds_python
from environments.runtime.pod import GATED, Phase, Pod, combine, prelude_error
from environments.runtime.spec import (
    ALIAS_VARIABLE,
    FILES_FOLDER,
    FILES_VARIABLE,
    WORKSPACE_FOLDER,
    WORKSPACE_VARIABLE,
    PodSpec,
    Prelude,
    Service,
)

EVERY_ADDRESS = ("0.0.0.0", "::")


class LocalPod:
    def __init__(self, spec: PodSpec, ports: dict[str, int], machine: Machine) -> None:
        self.spec, self.ports, self.machine = spec, ports, machine
        self.gate, self._deleted, self._stopping = asyncio.Event(), asyncio.Event(), asyncio.Event()
        self._host = machine.public_host if any(port.public for port in spec.ports) else LOOPBACK
        self.processes = [
            Process(spec, program, ports, machine, self._stopping, self._report)
            for program in (spec.main, *spec.services)
        ]
        self._prelude: Process | None = None
        self._holds = 0
        self.status = self._shared = Pod(
            ref=spec.ref,
            uid=str(uuid.uuid4()),
            name=spec.ref.name,
            created_at=datetime.now(UTC),
            shares_ip=True,
            shares_pids=not machine.sandbox.bwrap,
            services=tuple(service.name for service in spec.services),
        )
        self.folder = machine.scratch / self.status.uid

    async def live(self) -> None:
        """Returns once the pod has been deleted and its processes have ended."""
        try:
            if shortage := self._shortage():
                self._update(reason="Unschedulable", message=shortage)
            elif await self._let_in():
                await self._run(self.folder)
        except* CannotPull as errors:
            self._update(reason="ErrImagePull", message=str(errors.exceptions[0]))
        except* OSError as errors:
            self._update(phase=Phase.FAILED, reason="CreateContainerError", message=str(errors.exceptions[0]))
        await self._deleted.wait()
        await asyncio.to_thread(discard, self.folder)

    def delete(self, *, force: bool) -> None:
        self._stop(force=force or self.status.frozen)
        if not self._deleted.is_set():
            self._deleted.set()
            self._update(terminating_since=datetime.now(UTC))

    def evict_for_disk(self) -> None:
        message = f"Pod ephemeral local storage usage exceeds its limit of {self.spec.limits.disk_mib}Mi"
        self._update(phase=Phase.FAILED, reason="Evicted", message=message)
        self._stop(force=True)

    def freeze(self, frozen: bool) -> None:
        if not self._stopping.is_set():
            for process in self.processes:
                process.freeze() if frozen else process.thaw()
            self._update(frozen=frozen)

    @contextmanager
    def services_held(self) -> Iterator[None]:
        self._holds += 1
        try:
            for service in self.processes[1:]:
                service.freeze()
            yield
        finally:
            self._holds -= 1
            for service in () if self._holds or self.status.frozen else self.processes[1:]:
                service.thaw()

    def assign(self, project: str) -> None:
        self._update(ref=replace(self.spec.ref, owner=replace(self.spec.ref.owner, project=project)))

    def logs(self, lines: int, service: str) -> str:
        return "".join(each.output.tail(lines) for each in self.processes if each.program.name == service)

    def _stop(self, *, force: bool) -> None:
        self._stopping.set()
        for process in filter(None, [*self.processes, self._prelude]) if force else ():
            process.signal(signal.SIGKILL)

    async def _let_in(self) -> bool:
        if self.spec.gated:
            await self._wait_for(self.gate, GATED, "")
        await self._wait_for(self.machine.door.opened, "Unschedulable", "This machine is cordoned")
        return not self._deleted.is_set()

    async def _wait_for(self, opened: asyncio.Event, reason: str, message: str) -> None:
        if not opened.is_set():
            self._update(reason=reason, message=message)
            await self._unless_deleted(opened.wait())
            self._update(reason="", message="")

    async def _unless_deleted(self, work: Coroutine[Any, Any, object]) -> None:
        waits = [asyncio.create_task(each) for each in (work, self._deleted.wait())]
        done, unneeded = await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)
        for each in unneeded:
            each.cancel()
        for each in done:
            each.result()

    async def _fetch_image(self) -> None:
        image = await self.machine.images.get(self.spec)
        for process in self.processes:
            process.image = image if self.spec.runs_built(process.program) else None

    async def _run_prelude(self, prelude: Prelude, workspace: Bind, ip: str) -> bool:
        """Returns whether the rest can start."""
        source = self._fill(
            self.folder / "prelude", {name: (data, 0o644) for name, data in prelude.files.items()}
        )
        env = {"PORT": str(self.ports[prelude.port])} if prelude.port else {}
        program = Service(name="_prelude", image=prelude.image, command=prelude.command, env=env)
        once = replace(self.spec, restart=False, secret_env=None)
        self._prelude = Process(once, program, self.ports, self.machine, self._stopping, lambda: None)
        self._update(awaits=prelude.awaits)
        await self._prelude.supervise(
            [workspace, Bind(FILES_VARIABLE, source, FILES_FOLDER, read_only=True)], ip, ip
        )
        self._update(awaits="")
        if (code := self._prelude.status.get("exit_code")) and not self._stopping.is_set():
            error = prelude_error(self._prelude.output.tail(1), code)
            self._update(
                phase=Phase.PENDING if self.spec.restart else Phase.FAILED,
                reason="Error",
                prelude_error=error,
            )
        return code == 0

    async def _run(self, folder: Path) -> None:
        name, is_everywhere = socket.gethostname(), self._host in EVERY_ADDRESS
        ip = LOOPBACK if is_everywhere else self._host
        ports = {port.name: self.ports[port.name] for port in self.spec.ports}
        self._update(node=NAME, node_address=name if is_everywhere else ip, ip=ip, ports=ports)
        (main, *services), binds = self.processes, self._prepare(folder)
        if self.spec.built:
            await self._unless_deleted(self._fetch_image())
        if self.spec.prelude and not await self._run_prelude(self.spec.prelude, binds[0], ip):
            return
        async with asyncio.TaskGroup() as group:
            group.create_task(main.supervise([*binds, *self._secret_binds(folder)], self._host, ip))
            for service in services:
                group.create_task(service.supervise(binds, LOOPBACK, LOOPBACK))

    def _shortage(self) -> str:
        host = self.machine.describe()
        cpus, memory_mib = host.cpu, host.memory_mib
        if self.spec.limits.cpu > cpus:
            return f"Insufficient cpu: it needs {self.spec.limits.cpu:g}, and this machine has {cpus}"
        if self.spec.limits.memory_mib > memory_mib:
            return f"Insufficient memory: it needs {self.spec.limits.memory_mib} MiB of {memory_mib}"
        return ""

    def _prepare(self, folder: Path) -> list[Bind]:
        spec = self.spec
        binds = [Bind(m.variable, self.machine.source_of(m), m.folder, m.read_only) for m in spec.mounts]
        if spec.scratch is not None:
            files = {path: (text.encode(), seeds.mode_of(text)) for path, text in spec.scratch.items()}
            source = self._fill(folder / "workspace", files)
            binds.insert(0, Bind(WORKSPACE_VARIABLE, source, WORKSPACE_FOLDER, read_only=False))
            if spec.scratch_alias and not holds_python(spec.scratch_alias):
                binds.append(Bind(ALIAS_VARIABLE, source, spec.scratch_alias, read_only=False))
        if spec.files:
            source = self._fill(folder / "files", {name: (data, 0o644) for name, data in spec.files.items()})
            binds.append(Bind(FILES_VARIABLE, source, FILES_FOLDER, read_only=True))
        return binds

    def _secret_binds(self, folder: Path) -> list[Bind]:
        if not (file := self.spec.secret_file):
            return []
        source = self._fill(folder / "secret", {"file": (file.content.encode(), 0o644)})
        return [Bind(file.variable, source / "file", file.path, read_only=True)]

    def _fill(self, root: Path, files: dict[str, tuple[bytes, int]]) -> Path:
        """Only before the pod has run, when no link can be in the way."""
        root.mkdir(parents=True)
        for path, (content, mode) in files.items():
            (root / path).parent.mkdir(parents=True, exist_ok=True)
            (root / path).write_bytes(content)
            (root / path).chmod(mode)
        for each in (root, *root.rglob("*")):
            self.machine.sandbox.hand_over(each)
        return root

    def _update(self, **changes: Any) -> None:
        self._shared = replace(self._shared, **changes)
        self._report()

    def _report(self) -> None:
        status = self._shared
        if not status.reason:
            status = combine([replace(status, **process.status) for process in self.processes])
        if self._deleted.is_set():
            status = replace(status, ready=False)
        if status != self.status:
            self.status = status
            self.machine.report(status)
