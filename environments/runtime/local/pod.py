"""One pod on the local node: its folders, its containers and its status."""

import asyncio
import socket
import uuid
from collections import Counter
from collections.abc import Callable, Coroutine, Iterator, Mapping
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from environments.runtime import seeds
from environments.runtime.egress import Egress
from environments.runtime.egress_filter.refusals import Refusal
from environments.runtime.local.debugging import DebugContainers
from environments.runtime.local.disks import make_mount_points, remove_tree
from environments.runtime.local.engine import Bind, CannotPull, CannotStart
from environments.runtime.local.machine import NODE_NAME, Machine
from environments.runtime.local.plain import WILDCARD_ADDRESSES
from environments.runtime.local.supervisor import ContainerSupervisor
from environments.runtime.pod import GATED_REASON, Phase, Pod, merge_container_views, summarize_init_error
from environments.runtime.spec import (
    ALIAS_VARIABLE,
    FILES_FOLDER,
    FILES_VARIABLE,
    WORKSPACE_FOLDER,
    WORKSPACE_VARIABLE,
    InitContainer,
    PodSpec,
    ProgramSpec,
)
from environments.runtime.storage import CLEANUP_ROLES

RETRY_PULL_S = 10
MEMORY_EVENTS_FILE = "/dev/.memory.events"


class LocalPod:
    def __init__(
        self,
        spec: PodSpec,
        ports: dict[str, int],
        machine: Machine,
        on_refusals: Callable[[list[Refusal]], None] = lambda refusals: None,
    ) -> None:
        """`ports` are the numbers that the pod has been given from KIMO_LOCAL_PORTS."""
        self.spec, self.ports, self.machine = spec, ports, machine
        self.gate, self._deleted, self._stopping = asyncio.Event(), asyncio.Event(), asyncio.Event()
        uid = str(uuid.uuid4())
        self.folder = machine.scratch / uid
        self._sandbox = sandbox = machine.engine.sandbox(spec, self.folder, machine.store)
        sandbox.on_refusals = on_refusals
        self.supervisors = [
            ContainerSupervisor(spec, program, sandbox, self._stopping, self._report)
            for program in (spec.main, *spec.services)
        ]
        self.all_supervisors = list(self.supervisors)
        """The same, and those of the init container and of debug containers once they have started."""
        self.debug_containers = DebugContainers(
            spec, sandbox, self._stopping, self.all_supervisors, self._report
        )
        self.persistent_folders = machine.persistent_folders(spec)
        self.new_folders = {folder for folder in self.persistent_folders if not folder.exists()}
        self._pause_counts = Counter[ContainerSupervisor]()
        self.status = self._pod_status = Pod(
            ref=spec.ref,
            uid=uid,
            name=spec.ref.name,
            created_at=datetime.now(UTC),
            guest_address=sandbox.guest_address,
            shares_ip=sandbox.shares_ip,
            shares_pids=sandbox.shares_pids,
            loses_workspace=spec.scratch is not None and not spec.store_path,
            allows_debugging=spec.allows_debugging,
            egress=spec.egress,
            grace_s=spec.grace_s,
            services=tuple(service.name for service in spec.services),
        )

    async def run_until_deleted(self) -> None:
        """Run the pod, and return once it has been deleted, and its processes and folder are gone."""
        try:
            if misfit := self._describe_misfit():
                self._update(reason="Unschedulable", message=misfit)
            elif await self._wait_until_schedulable():
                await self._run()
        except* OSError as errors:
            cause = errors.exceptions[0]
            permanent = {"start_error": str(cause)} if isinstance(cause, CannotStart) else {}
            self._update(phase=Phase.FAILED, reason="CreateContainerError", message=str(cause), **permanent)
        finally:
            for supervisor in self.supervisors:
                supervisor.log.close()
            await self._sandbox.aclose()
        await self._deleted.wait()
        await asyncio.to_thread(remove_tree, self.folder)

    def delete(self, *, force: bool) -> None:
        """Mark the pod as terminating and stop it. With `force`, or if it is frozen, kill it at once."""
        self._stop(force=force or self.status.frozen)
        if not self._deleted.is_set():
            self._deleted.set()
            self._update(terminating_since=datetime.now(UTC))

    def evict(self, cause: str) -> None:
        """Kill the pod for having passed one of its limits. `cause` is a sentence for its owner."""
        if not self._pod_status.ended:
            self._update(phase=Phase.FAILED, reason="Evicted", message=cause, over_limit=True)
            self._stop(force=True)

    def freeze(self, frozen: bool) -> None:
        """Stop or continue all of the pod's processes, and show that in its status, unless it is stopping."""
        if not self._stopping.is_set():
            self._update(frozen=frozen)
            self._apply_pauses(self.supervisors)

    @contextmanager
    def paused(self, *, only_services: bool = False) -> Iterator[None]:
        """Keep the pod's processes stopped until the block ends, without showing the pod as frozen."""
        chosen = self.supervisors[1:] if only_services else list(self.all_supervisors)
        self._pause_counts.update(chosen)
        try:
            self._apply_pauses(chosen)
            yield
        finally:
            self._pause_counts.subtract(chosen)
            self._apply_pauses(chosen)

    def set_project(self, project: str) -> None:
        self._update(ref=replace(self.spec.ref, owner=replace(self.spec.ref.owner, project=project)))

    async def set_egress(self, allowed: Egress) -> None:
        """Replace what the pod may reach, and show that in its status. Raises OSError."""
        await self._sandbox.set_egress(allowed)
        self._update(egress=allowed)

    def _stop(self, *, force: bool) -> None:
        """Tell the containers to stop within the grace period, or with `force`, kill them."""
        self._stopping.set()
        if force:
            for supervisor in self.all_supervisors:
                supervisor.kill()

    def _apply_pauses(self, supervisors: list[ContainerSupervisor]) -> None:
        """Stop each container that is paused or in a frozen pod, and continue the others."""
        for supervisor in supervisors:
            if self._pause_counts[supervisor] or self.status.frozen:
                supervisor.freeze()
            else:
                supervisor.thaw()

    async def _wait_until_schedulable(self) -> bool:
        """Wait until the pod is ungated and the node uncordoned. Return False if the pod has been deleted."""
        if self.spec.gated:
            await self._wait_for(self.gate, GATED_REASON, "")
        if self.spec.ref.role not in CLEANUP_ROLES:
            await self._wait_for(self.machine.schedulable, "Unschedulable", "This machine is cordoned")
        return not self._deleted.is_set()

    async def _wait_for(self, event: asyncio.Event, reason: str, message: str) -> None:
        """Wait until the event is set or the pod is deleted, with that reason in the status meanwhile."""
        if not event.is_set():
            self._update(reason=reason, message=message)
            await self._unless_deleted(event.wait())
            self._update(reason="", message="")

    async def _unless_deleted(self, work: Coroutine[Any, Any, object]) -> None:
        """Await `work`, but cancel it and return if the pod is deleted first."""
        waits = [asyncio.create_task(each) for each in (work, self._deleted.wait())]
        done, unneeded = await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)
        for each in unneeded:
            each.cancel()
        await asyncio.gather(*unneeded, return_exceptions=True)
        for each in done:
            each.result()

    async def _pull_images(self) -> None:
        """Pull the pod's images, retrying for ever as a kubelet does. The owner decides when to give up."""
        while True:
            try:
                await self._sandbox.pull(self._report_progress)
            except CannotPull as error:
                self._update(reason="ErrImagePull", message=str(error), progress="")
                await asyncio.sleep(RETRY_PULL_S)
            else:
                self._update(reason="", message="", progress="")
                return

    def _report_progress(self, line: str) -> None:
        """Show a pull's progress in the status, unless that has an earlier error to show."""
        if not self._pod_status.reason:
            self._update(progress=line)

    async def _fail_if_network_is_lost(self) -> None:
        await self._sandbox.wait_for_network_loss()
        self._update(phase=Phase.FAILED, reason="NetworkLost", message="Its network helper was killed")
        self._stop(force=True)

    async def _run_init_container(self, init: InitContainer, workspace: Bind) -> bool:
        """Run the init container once, and return whether it succeeded. A failure goes into the status."""
        source = self._create_folder(self.folder / "prelude", init.files)
        env = {"PORT": str(self._sandbox.inner_ports[init.port])} if init.port else {}
        # The name is part of a path under `image_volumes`, and no service can have it.
        program = ProgramSpec(name="_prelude", image=init.image, command=init.command, env=env)
        spec = replace(self.spec, restart=False)
        supervisor = ContainerSupervisor(spec, program, self._sandbox, self._stopping, on_change=lambda: None)
        self.all_supervisors.append(supervisor)
        self._update(awaited_snapshot=init.awaited_snapshot)
        await supervisor.supervise([workspace, Bind(FILES_VARIABLE, source, FILES_FOLDER, read_only=True)])
        self._update(awaited_snapshot="")
        if (code := supervisor.status.get("exit_code")) and not self._stopping.is_set():
            error = supervisor.status["start_error"] or summarize_init_error(supervisor.log.tail(1), code)
            phase = Phase.PENDING if self.spec.restart else Phase.FAILED
            self._update(phase=phase, reason="Error", init_error=error)
        return code == 0

    async def _run(self) -> None:
        """Pull images, set up folders and network, then run the init container and the rest to their end."""
        host, sandbox = self.machine.public_host, self._sandbox
        address = socket.gethostname() if host in WILDCARD_ADDRESSES else host
        self._update(node=NODE_NAME, node_address=address)
        await self._unless_deleted(self._pull_images())
        if self._deleted.is_set():
            return
        (main, *services), binds = self.supervisors, self._prepare_binds()
        await sandbox.open(binds, host, self.ports)
        self._update(ip=sandbox.ip, ports=sandbox.ports)
        watch = asyncio.create_task(self._fail_if_network_is_lost())
        try:
            if (init := self.spec.init_container) and not await self._run_init_container(init, binds[0]):
                return
            if mount_points := self.spec.workspace_mount_points:
                make_mount_points(binds[0].source, mount_points)
            own_binds = [*self._secret_binds(), *self._memory_binds()]
            own_binds += self.debug_containers.open(self.folder / "debug")
            async with asyncio.TaskGroup() as group:
                group.create_task(main.supervise([*binds, *own_binds]))
                for service in services:
                    group.create_task(service.supervise(binds))
        finally:
            watch.cancel()
            await self.debug_containers.close()

    def _describe_misfit(self) -> str:
        """Return why the pod's CPU or memory is more than this whole machine has, or "" if it fits."""
        limits, node = self.spec.limits, self.machine.describe()
        if limits.cpu > node.cpu:
            return f"Insufficient cpu: it needs {limits.cpu:g}, and this machine has {node.cpu}"
        if limits.memory_mib > node.memory_mib:
            return f"Insufficient memory: it needs {limits.memory_mib} MiB of {node.memory_mib}"
        return ""

    def _prepare_binds(self) -> list[Bind]:
        """Create the pod's workspace and $FILES, and return the binds that all of its containers get."""
        spec = self.spec
        binds = [Bind(m.variable, self.machine.source_of(m), m.folder, m.read_only) for m in spec.mounts]
        if spec.scratch is not None:
            source = self._prepare_workspace(spec.scratch)
            binds.insert(0, Bind(WORKSPACE_VARIABLE, source, WORKSPACE_FOLDER, read_only=False))
            if spec.scratch_alias:
                binds.append(Bind(ALIAS_VARIABLE, source, spec.scratch_alias, read_only=False))
        for mount in spec.mounts:
            binds += [
                Bind("", self.machine.source_of(mount), alias, mount.read_only) for alias in mount.aliases
            ]
        if spec.files:
            source = self._create_folder(self.folder / "files", spec.files)
            binds.append(Bind(FILES_VARIABLE, source, FILES_FOLDER, read_only=True))
        return binds

    def _secret_binds(self) -> list[Bind]:
        """Write the spec's secret file and return its bind, or nothing if the spec has none."""
        if not (file := self.spec.secret_file):
            return []
        source = self._create_folder(self.folder / "secret", {"file": file.content.encode()})
        return [Bind(file.variable, source / "file", file.path, read_only=True)]

    def _memory_binds(self) -> list[Bind]:
        """Create and return the bind of the file that counts out-of-memory kills, if the pod has a guest."""
        if not self.spec.allows_exec:
            return []
        source = self._create_folder(self.folder / "memory", {"events": b"oom_kill 0\n"}) / "events"
        self.supervisors[0].memory_events = source
        return [Bind("KIMO_MEMORY_EVENTS", source, MEMORY_EVENTS_FILE, read_only=True)]

    def _prepare_workspace(self, seed: dict[str, str]) -> Path:
        """Return the workspace's folder, which is created from `seed` unless the store has it already."""
        store, files = self.machine.store, {path: text.encode() for path, text in seed.items()}
        modes = {path: seeds.mode_of(text) for path, text in seed.items()}
        if not self.spec.store_path:
            return self._create_folder(self.folder / "workspace", files, modes)
        if not (workspace := store / self.spec.store_path).exists():
            for parent in reversed(workspace.relative_to(store).parents[:-1]):
                (store / parent).mkdir(exist_ok=True)
                self.machine.engine.chown_to_pod_user(store / parent)
            remove_tree(draft := workspace.with_suffix(".part"))
            self._create_folder(draft, files, modes).rename(workspace)
        return workspace

    def _create_folder(self, root: Path, files: dict[str, bytes], modes: Mapping[str, int] = {}) -> Path:
        """Create and return a folder with these files, for the pod's user. No pod may have written there."""
        root.mkdir(parents=True)
        for path, content in files.items():
            (root / path).parent.mkdir(parents=True, exist_ok=True)
            (root / path).write_bytes(content)
            (root / path).chmod(modes.get(path, 0o644))
        for each in (root, *root.rglob("*")):
            self.machine.engine.chown_to_pod_user(each)
        return root

    def _update(self, **changes: Any) -> None:
        """Change fields of the status that are about the whole pod, and report the result."""
        self._pod_status = replace(self._pod_status, **changes)
        self._report()

    def _report(self) -> None:
        """Recompute `status` from the pod's and its containers' fields, and report it if it has changed."""
        sandbox = self._sandbox
        status = replace(self._pod_status, warning=sandbox.warning, failure_hint=sandbox.failure_hint)
        status = replace(status, debug_containers=self.debug_containers.statuses)
        if not status.reason:
            status = merge_container_views([replace(status, **each.status) for each in self.supervisors])
        if self._deleted.is_set():
            status = replace(status, ready=False)
        if status != self.status:
            self.status = status
            self.machine.report(status)
