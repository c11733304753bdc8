"""One pod on the local node: its folders, its processes, and what they add up to."""

import asyncio
import socket
import uuid
from collections import Counter
from collections.abc import Coroutine, Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from environments.runtime import seeds
from environments.runtime.local.disks import discard
from environments.runtime.local.engine import Bind, CannotPull, CannotStart
from environments.runtime.local.machine import NAME, Machine
from environments.runtime.local.plain import EVERY_ADDRESS
from environments.runtime.local.process import Process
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
from environments.runtime.storage import CLEANING_ROLES

RETRY_PULL_S = 10
MEMORY_EVENTS = "/dev/.memory.events"


class LocalPod:
    def __init__(self, spec: PodSpec, ports: dict[str, int], machine: Machine) -> None:
        """`ports` are the numbers that it has been given from KIMO_LOCAL_PORTS."""
        self.spec, self.ports, self.machine = spec, ports, machine
        self.gate, self._deleted, self._stopping = asyncio.Event(), asyncio.Event(), asyncio.Event()
        uid = str(uuid.uuid4())
        self.folder = machine.scratch / uid
        self._sandbox = sandbox = machine.engine.sandbox(spec, self.folder, machine.store)
        self.processes = [
            Process(spec, program, sandbox, self._stopping, self._report)
            for program in (spec.main, *spec.services)
        ]
        self.all_processes = list(self.processes)
        """With the prelude's, once that has begun."""
        self.lasting_folders = machine.lasting_folders(spec)
        self.new_folders = {folder for folder in self.lasting_folders if not folder.exists()}
        self._holds = Counter[Process]()
        self.status = self._shared = Pod(
            ref=spec.ref,
            uid=uid,
            name=spec.ref.name,
            created_at=datetime.now(UTC),
            guest_address=sandbox.guest_address,
            shares_ip=sandbox.shares_ip,
            shares_pids=sandbox.shares_pids,
            loses_workspace=spec.scratch is not None and not spec.stored_at,
            grace_s=spec.grace_s,
            services=tuple(service.name for service in spec.services),
        )

    async def live(self) -> None:
        """Returns once the pod has been deleted and its processes have ended."""
        try:
            if shortage := self._shortage():
                self._update(reason="Unschedulable", message=shortage)
            elif await self._let_in():
                await self._run(self.folder)
        except* OSError as errors:
            cause = errors.exceptions[0]
            lasting = {"start_error": str(cause)} if isinstance(cause, CannotStart) else {}
            self._update(phase=Phase.FAILED, reason="CreateContainerError", message=str(cause), **lasting)
        finally:
            for process in self.processes:
                process.output.close()
            await self._sandbox.aclose()
        await self._deleted.wait()
        await asyncio.to_thread(discard, self.folder)

    def delete(self, *, force: bool) -> None:
        self._stop(force=force or self.status.frozen)
        if not self._deleted.is_set():
            self._deleted.set()
            self._update(terminating_since=datetime.now(UTC))

    def evict(self, cause: str) -> None:
        """Kill the pod for having passed one of its limits. `cause` is a sentence for its owner."""
        if not self._shared.ended:
            self._update(phase=Phase.FAILED, reason="Evicted", message=cause, over_limit=True)
            self._stop(force=True)

    def freeze(self, frozen: bool) -> None:
        if not self._stopping.is_set():
            self._update(frozen=frozen)
            self._stop_or_continue(self.processes)

    @contextmanager
    def held(self, *, only_services: bool = False) -> Iterator[None]:
        """Keep its processes stopped until the block ends, without showing the pod as frozen."""
        chosen = self.processes[1:] if only_services else list(self.all_processes)
        self._holds.update(chosen)
        try:
            self._stop_or_continue(chosen)
            yield
        finally:
            self._holds.subtract(chosen)
            self._stop_or_continue(chosen)

    def assign(self, project: str) -> None:
        self._update(ref=replace(self.spec.ref, owner=replace(self.spec.ref.owner, project=project)))

    def _stop(self, *, force: bool) -> None:
        self._stopping.set()
        for process in self.all_processes if force else ():
            process.kill()

    def _stop_or_continue(self, processes: list[Process]) -> None:
        for process in processes:
            process.freeze() if self._holds[process] or self.status.frozen else process.thaw()

    async def _let_in(self) -> bool:
        if self.spec.gated:
            await self._wait_for(self.gate, GATED, "")
        if self.spec.ref.role not in CLEANING_ROLES:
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
        await asyncio.gather(*unneeded, return_exceptions=True)
        for each in done:
            each.result()

    async def _pull_images(self) -> None:
        """Try until it succeeds, as a kubelet does. The pod's owner decides when to give up."""
        while True:
            try:
                await self._sandbox.pull(
                    lambda line: None if self._shared.reason else self._update(progress=line)
                )
            except CannotPull as error:
                self._update(reason="ErrImagePull", message=str(error), progress="")
                await asyncio.sleep(RETRY_PULL_S)
            else:
                self._update(reason="", message="", progress="")
                return

    async def _fail_if_network_is_lost(self) -> None:
        await self._sandbox.lost()
        self._update(phase=Phase.FAILED, reason="NetworkLost", message="Its network helper was killed")
        self._stop(force=True)

    async def _run_prelude(self, prelude: Prelude, workspace: Bind) -> bool:
        """Returns whether the rest can start."""
        source = self._fill(
            self.folder / "prelude", {name: (data, 0o644) for name, data in prelude.files.items()}
        )
        env = {"PORT": str(self._sandbox.inner_ports[prelude.port])} if prelude.port else {}
        program = Service(name="_prelude", image=prelude.image, command=prelude.command, env=env)
        process = Process(
            replace(self.spec, restart=False), program, self._sandbox, self._stopping, lambda: None
        )
        self.all_processes.append(process)
        self._update(awaits=prelude.awaits)
        await process.supervise([workspace, Bind(FILES_VARIABLE, source, FILES_FOLDER, read_only=True)])
        self._update(awaits="")
        if (code := process.status.get("exit_code")) and not self._stopping.is_set():
            self._update(
                phase=Phase.PENDING if self.spec.restart else Phase.FAILED,
                reason="Error",
                prelude_error=process.status["start_error"] or prelude_error(process.output.tail(1), code),
            )
        return code == 0

    async def _run(self, folder: Path) -> None:
        host, sandbox = self.machine.public_host, self._sandbox
        self._update(node=NAME, node_address=socket.gethostname() if host in EVERY_ADDRESS else host)
        await self._unless_deleted(self._pull_images())
        if self._deleted.is_set():
            return
        (main, *services), binds = self.processes, self._prepare(folder)
        await sandbox.open(binds, host, self.ports)
        self._update(ip=sandbox.ip, ports=sandbox.ports)
        watch = asyncio.create_task(self._fail_if_network_is_lost())
        try:
            if self.spec.prelude and not await self._run_prelude(self.spec.prelude, binds[0]):
                return
            async with asyncio.TaskGroup() as group:
                group.create_task(
                    main.supervise([*binds, *self._secret_binds(folder), *self._memory_binds(folder)])
                )
                for service in services:
                    group.create_task(service.supervise(binds))
        finally:
            watch.cancel()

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
            source = self._store(files) if spec.stored_at else self._fill(folder / "workspace", files)
            binds.insert(0, Bind(WORKSPACE_VARIABLE, source, WORKSPACE_FOLDER, read_only=False))
            if spec.scratch_alias:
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

    def _memory_binds(self, folder: Path) -> list[Bind]:
        """Return the file that tells the guest when a process was killed for memory, if it has a guest."""
        if not self.spec.allows_exec:
            return []
        source = self._fill(folder / "memory", {"events": (b"oom_kill 0\n", 0o644)}) / "events"
        self.processes[0].memory_events = source
        return [Bind("KIMO_MEMORY_EVENTS", source, MEMORY_EVENTS, read_only=True)]

    def _store(self, files: dict[str, tuple[bytes, int]]) -> Path:
        """Return the workspace in the store, after creating it with these files if it is not there."""
        store = self.machine.store
        if not (place := store / self.spec.stored_at).exists():
            for parent in reversed(place.relative_to(store).parents[:-1]):
                (store / parent).mkdir(exist_ok=True)
                self.machine.engine.hand_over(store / parent)
            discard(draft := place.with_suffix(".part"))
            self._fill(draft, files).rename(place)
        return place

    def _fill(self, root: Path, files: dict[str, tuple[bytes, int]]) -> Path:
        """Only before the pod has run, when no link can be in the way."""
        root.mkdir(parents=True)
        for path, (content, mode) in files.items():
            (root / path).parent.mkdir(parents=True, exist_ok=True)
            (root / path).write_bytes(content)
            (root / path).chmod(mode)
        for each in (root, *root.rglob("*")):
            self.machine.engine.hand_over(each)
        return root

    def _update(self, **changes: Any) -> None:
        self._shared = replace(self._shared, **changes)
        self._report()

    def _report(self) -> None:
        status = replace(self._shared, warning=self._sandbox.warning, failure_hint=self._sandbox.failure_hint)
        if not status.reason:
            status = combine([replace(status, **process.status) for process in self.processes])
        if self._deleted.is_set():
            status = replace(status, ready=False)
        if status != self.status:
            self.status = status
            self.machine.report(status)
