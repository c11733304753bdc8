"""The node process. Its pods end with it, and Kimo then recovers them as it would on a cluster."""

import asyncio
import logging
import signal
import time
from collections import deque
from collections.abc import Awaitable, Callable
from contextlib import closing, nullcontext, suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

import msgspec

from environments.runtime.egress_filter.refusals import RefusalBuffer
from environments.runtime.local import memory_monitor, protocol
from environments.runtime.local.disk_monitor import DiskMonitor
from environments.runtime.local.disks import remove_tree
from environments.runtime.local.engine import Engine
from environments.runtime.local.log_buffer import LogBuffer
from environments.runtime.local.machine import Machine
from environments.runtime.local.pod import LocalPod
from environments.runtime.local.ports import NoFreePort, PortAllocator
from environments.runtime.local.process_trees import cpu_seconds, is_alive
from environments.runtime.local.usage_sampler import UsageSampler
from environments.runtime.pod import Pod, RunningCommand
from environments.runtime.spec import MAIN, PodSpec
from environments.runtime.storage import CLEANUP_ROLES, GUEST_BUNDLES
from environments.runtime.workloads import PodEvent
from kimo.core.storage.disk import Disk

POLL_S = 0.25
MAX_FAILURES_PER_MINUTE = 20
MAX_UNREAD_BYTES = 16 * 2**20
NO_FREE_PORT = "Every port in KIMO_LOCAL_PORTS is taken"

log = logging.getLogger(__name__)


class Deployment(NamedTuple):
    spec: PodSpec
    ports: dict[str, int]


class LocalNode:
    def __init__(
        self, engine: Engine, store: Path, state: Path, disk: Disk, public_host: str, ports: range
    ) -> None:
        self.machine = Machine(engine, store, state, public_host, self._report)
        self.pods: dict[str, LocalPod] = {}
        self.deployments: dict[str, Deployment] = {}
        self.pod_tasks: set[asyncio.Task[None]] = set()
        self.watchers: set[asyncio.StreamWriter] = set()
        self.refusals = RefusalBuffer()
        self.ports, self.disk = PortAllocator(ports), disk
        self.disk_monitor = DiskMonitor(self.pods.values(), disk, engine)
        self.usage_sampler = UsageSampler(self.pods.values(), self.disk_monitor)

    async def serve(self, path: Path) -> None:
        """Serve the Unix socket and enforce limits until SIGINT or SIGTERM, and then delete all pods.

        If a monitor of the limits keeps failing, stop in the same way and raise its error.
        """
        remove_tree(self.machine.scratch)
        self.machine.scratch.mkdir(exist_ok=True)
        for folder in (self.machine.store, self.machine.store / GUEST_BUNDLES):
            folder.mkdir(parents=True, exist_ok=True)
            self.machine.engine.chown_to_pod_user(folder)
        stopping = asyncio.Event()
        for signum in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(signum, stopping.set)
        server = await asyncio.start_unix_server(
            self._handle_connection, path, limit=protocol.MAX_LINE_BYTES, backlog=1024
        )
        path.chmod(0o600)
        limit_memory, disk = partial(memory_monitor.enforce_limits, self.pods.values()), self.disk_monitor
        loops = (limit_memory, disk.enforce_limits, disk.enforce_reserve, disk.collect_images)
        monitors = [asyncio.create_task(_keep_running(each)) for each in loops]
        for monitor in monitors:  # With no limits the node must not go on, so it exits, and is restarted.
            monitor.add_done_callback(lambda _: stopping.set())
        await stopping.wait()
        server.close()
        for each in monitors:
            each.cancel()
        self.deployments.clear()
        for pod in self.pods.values():
            pod.delete(force=False)
        await asyncio.gather(*self.pod_tasks)
        for each in monitors:
            with suppress(asyncio.CancelledError):
                await each

    def list_running(self) -> set[RunningCommand]:
        """Return the running main commands that the meter may charge for, leaving out terminating pods.

        It runs on the meter's thread, and asks the kernel, since this loop may be late to hear of an exit.
        """
        pods = [pod for pod in list(self.pods.values()) if not pod.status.terminating_since]
        mains = ((pod.spec.ref, pod.status.uid, pod.supervisors[0].container) for pod in pods)
        return {
            RunningCommand(f"{uid}/{container.pid}", ref.owner.id, ref.generation)
            for ref, uid, container in mains
            if container and ref.role == MAIN and is_alive(container.pid)
        }

    async def _handle_connection(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        """Read one request from a client, send its response or stream, and close the connection."""
        # Python 3.11 logs a handler that is cancelled at exit as a crash.
        with closing(writer), suppress(ConnectionError, msgspec.DecodeError, asyncio.CancelledError):
            request = msgspec.json.decode(await reader.readline(), type=protocol.NodeRequest)
            match request:
                case protocol.WatchPods():
                    await self._watch(reader, writer)
                case protocol.TakeRefusals():
                    await self._send_refusals(reader, writer)
                case protocol.PauseServices(uid):
                    await self._pause_services(uid, reader, writer)
                case protocol.FollowLogs(uid, service, lines, after):
                    if buffer := self._find_log(uid, service):
                        await buffer.follow(lines, after, reader, writer)
                case _:
                    try:
                        _send(writer, await self._respond(request))
                    except NoFreePort:
                        _send(writer, protocol.NotCreated(NO_FREE_PORT, is_transient=True))

    async def _respond(self, request: protocol.NodeRequest) -> object:
        """Carry out a request that has a single response, and return that. Raises NoFreePort."""
        pod = self._find_pod(request.uid) if isinstance(request, protocol.PodRequest) else None
        match request:
            case protocol.Create(spec) | protocol.Deploy(spec) if error := self._check_admission(spec):
                return error
            case protocol.Create(spec) if spec.ref.name not in self.pods:
                self._start(spec, self._choose_ports(spec, is_deployed=False))
            case protocol.Deploy(spec):
                return list(self._deploy(spec).items())
            case protocol.Undeploy(ref):
                return self._undeploy(ref.name)
            case protocol.ListDeployments():
                return [each.spec.ref for each in self.deployments.values()]
            case protocol.ListPods(owner_id):
                return [pod.status for pod in self.pods.values() if owner_id in (None, pod.spec.ref.owner.id)]
            case protocol.Ungate() if pod:
                pod.gate.set()
            case protocol.SetProject(project=project) if pod:
                pod.set_project(project)
            case protocol.SetEgress(egress=allowed) if pod:
                try:
                    await pod.set_egress(allowed)
                except OSError as error:
                    return str(error) or "its egress filter does not answer"
            case protocol.Delete(force=force) if pod:
                pod.delete(force=force)
            case protocol.Execute(command=command, line=line) if pod:
                return await pod.supervisors[0].execute(command, line)
            case protocol.AddDebugContainer(container=container) if pod:
                pod.debug_containers.add(container)
            case protocol.Freeze(frozen=frozen) if pod:
                pod.freeze(frozen)
            case protocol.CpuSeconds():
                supervisors = pod.supervisors if pod else []
                return cpu_seconds(process for each in supervisors for process in each.processes())
            case protocol.Logs(uid, lines, service):
                return buffer.tail(lines) if (buffer := self._find_log(uid, service)) else ""
            case protocol.Describe():
                return self.machine.describe()
            case protocol.Diagnose():
                return self.machine.diagnose()
            case protocol.DescribeIsolation():
                return self.machine.engine.isolation
            case protocol.Cordon(cordoned, persist):
                self.machine.cordon(cordoned=cordoned, persist=persist)
            case protocol.CreateVolume(id, size_gib):
                return self.machine.volumes.create(id, size_gib)
            case protocol.DeleteVolume(id):
                self.machine.volumes.delete(id)
            case protocol.ListVolumes():
                return self.machine.volumes.ids()
            case protocol.MeasureFolders(paths):
                return await self.disk_monitor.get_sizes([self.machine.store / path for path in paths])
        return None

    def _deploy(self, spec: PodSpec) -> dict[str, int]:
        """Start the deployment, or replace its pod if `spec` is newer. Return its public ports by name."""
        name = spec.ref.name
        old = self.deployments.get(name)
        if old is None or old.spec.ref.generation < spec.ref.generation:
            ports = old.ports if old else self._choose_ports(spec, is_deployed=True)
            self.deployments[name] = Deployment(spec, ports)
            if pod := self.pods.get(name):
                pod.delete(force=False)
            else:
                self._start(*self.deployments[name])
        return {port.name: self.deployments[name].ports[port.name] for port in spec.ports if port.public}

    def _undeploy(self, name: str) -> bool:
        """Forget the deployment and delete its pod. Return whether there was such a deployment."""
        was_deployed = self.deployments.pop(name, None) is not None
        if was_deployed and (pod := self.pods.get(name)):
            pod.delete(force=False)
        return was_deployed

    def _start(self, spec: PodSpec, ports: dict[str, int]) -> None:
        """Add a pod with these ports of the machine, and run it in a task of its own."""
        pod = self.pods[spec.ref.name] = LocalPod(spec, ports, self.machine, self.refusals.add)
        task = asyncio.create_task(self._run_pod(pod))
        self.pod_tasks.add(task)
        task.add_done_callback(self.pod_tasks.discard)

    async def _run_pod(self, pod: LocalPod) -> None:
        """Run a pod until it is deleted, then forget it, and start another if it belongs to a deployment."""
        try:
            await pod.run_until_deleted()
        finally:
            del self.pods[pod.spec.ref.name]
            self._report(pod.status)
        if deployment := self.deployments.get(pod.spec.ref.name):
            self._start(*deployment)

    def _check_admission(self, spec: PodSpec) -> protocol.NotCreated | None:
        """Return why the node will not create this pod now, or None. Cleanup pods run on a full disk too."""
        if error := self.machine.engine.rejection_reason(spec):
            return protocol.NotCreated(error)
        is_new = spec.ref.name not in self.pods and spec.ref.name not in self.deployments
        if is_new and spec.ref.role not in CLEANUP_ROLES and (shortage := self.disk.describe_shortage()):
            return protocol.NotCreated(shortage.rstrip("."), is_transient=True)
        folders = self.machine.persistent_folders(spec) if is_new and spec.ref.role == MAIN else {}
        if error := self.disk_monitor.overage.blocking_error(folders):
            return protocol.NotCreated(error)
        return None

    def _find_pod(self, uid: str) -> LocalPod | None:
        return next((pod for pod in self.pods.values() if pod.status.uid == uid), None)

    def _find_log(self, uid: str, service: str) -> LogBuffer | None:
        """Return the log of the pod's service, or with no name that of its main command."""
        supervisors = pod.supervisors if (pod := self._find_pod(uid)) else []
        return next((each.log for each in supervisors if each.program.name == service), None)

    def _choose_ports(self, spec: PodSpec, *, is_deployed: bool) -> dict[str, int]:
        """Return a free port of the machine for each of the pod's ports that needs one. Raises NoFreePort."""
        in_use = {number for pod in self.pods.values() for number in pod.ports.values()}
        preferred = {port.name: port.node_port for port in spec.ports}
        names = self.machine.engine.machine_ports(spec, is_deployed=is_deployed)
        return {name: self.ports.allocate(in_use, preferred.get(name)) for name in names}

    async def _watch(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        """Send the client all pods, and then each change and a regular keep-alive, until it disconnects."""
        _send(writer, PodEvent([pod.status for pod in self.pods.values()], is_resync=True))
        self.watchers.add(writer)
        try:
            while not reader.at_eof() and not writer.is_closing():
                await asyncio.sleep(protocol.KEEPALIVE_S)
                _send(writer, PodEvent())
        finally:
            self.watchers.discard(writer)

    async def _send_refusals(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        """Send the client the new refusals each second, until it disconnects."""
        while not reader.at_eof() and not writer.is_closing():
            _send(writer, self.refusals.take())
            await writer.drain()
            await asyncio.sleep(1)

    async def _pause_services(
        self, uid: str, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        """Stop the pod's services, tell the client so, and continue them when it disconnects."""
        pod = self._find_pod(uid)
        with pod.paused(only_services=True) if pod else nullcontext():
            _send(writer, None)
            await reader.read()

    def _report(self, status: Pod) -> None:
        """Send a pod's new status to every watching client."""
        for writer in self.watchers:
            _send(writer, PodEvent([status]))


async def _keep_running(monitor: Callable[[], Awaitable[None]]) -> None:
    """Run a monitor, and run it again if it fails. Raises its error if it keeps failing."""
    failures = deque[float](maxlen=MAX_FAILURES_PER_MINUTE)
    while True:
        try:
            await monitor()
        except Exception:
            failures.append(time.monotonic())
            if len(failures) == failures.maxlen and failures[-1] - failures[0] < 60:
                raise
            log.exception("A monitor of the pods' limits failed, and starts again")
            await asyncio.sleep(0.1)


def _send(writer: asyncio.StreamWriter, message: object) -> None:
    """Queue a line of JSON for a client, or abort its connection if it has left too much unread."""
    if writer.transport.get_write_buffer_size() > MAX_UNREAD_BYTES:
        writer.transport.abort()  # A watcher that fell behind gets a full list when it reconnects.
    elif not writer.is_closing():
        writer.write(msgspec.json.encode(message) + b"\n")
