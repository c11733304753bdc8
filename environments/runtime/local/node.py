"""The node process. Its pods end with it, and Kimo then recovers them as it would on a cluster."""

import asyncio
import logging
import signal
import time
from collections import deque
from collections.abc import Awaitable, Callable, Iterator
from contextlib import ExitStack, closing, suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

import msgspec

from environments.runtime.local import memory, protocol
from environments.runtime.local.disks import VolumeFolders, discard
from environments.runtime.local.door import Door
from environments.runtime.local.engine import Engine
from environments.runtime.local.machine import Machine
from environments.runtime.local.output import Output
from environments.runtime.local.pod import LocalPod
from environments.runtime.local.ports import NoFreePort, Ports
from environments.runtime.local.space import SpaceMonitor
from environments.runtime.local.trees import cpu_seconds, is_alive
from environments.runtime.pod import Pod, Running
from environments.runtime.spec import MAIN, PodSpec
from environments.runtime.storage import CLEANING_ROLES, GUEST_KITS
from environments.runtime.workloads import Notice
from kimo.core.storage.disk import Disk

LOOK_S = 0.25
MAX_FAILURES_PER_MINUTE = 20
MAX_UNREAD_BYTES = 16 * 2**20
NO_FREE_PORT = "Every port in KIMO_LOCAL_PORTS is taken"

log = logging.getLogger(__name__)


class Deployment(NamedTuple):
    spec: PodSpec
    ports: dict[str, int]


class Node:
    def __init__(
        self, engine: Engine, store: Path, state: Path, disk: Disk, public_host: str, ports: range
    ) -> None:
        self.machine = Machine(
            engine=engine,
            store=store,
            volumes=VolumeFolders(store.with_name("volumes"), engine.hand_over),
            scratch=state / "files",
            door=Door(state / "cordoned"),
            report=self._report,
            public_host=public_host,
        )
        self.pods: dict[str, LocalPod] = {}
        self.deployments: dict[str, Deployment] = {}
        self.lives: set[asyncio.Task[None]] = set()
        self.watchers: set[asyncio.StreamWriter] = set()
        self.ports, self.disk = Ports(ports), disk
        self.space = SpaceMonitor(self.pods.values(), disk, engine)

    async def serve(self, path: Path) -> None:
        discard(self.machine.scratch)
        self.machine.scratch.mkdir(exist_ok=True)
        for folder in (self.machine.store, self.machine.store / GUEST_KITS):
            folder.mkdir(parents=True, exist_ok=True)
            self.machine.engine.hand_over(folder)
        stopping = asyncio.Event()
        for signum in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(signum, stopping.set)
        server = await asyncio.start_unix_server(
            self._converse, path, limit=protocol.MAX_LINE_BYTES, backlog=1024
        )
        path.chmod(0o600)
        limit_memory, space = partial(memory.enforce, self.pods.values()), self.space
        monitors = [
            asyncio.create_task(_retry(monitor))
            for monitor in (limit_memory, space.enforce_limits, space.enforce_reserve, space.collect_images)
        ]
        for monitor in monitors:  # With no limits the node must not go on, so it exits, and is restarted.
            monitor.add_done_callback(lambda _: stopping.set())
        await stopping.wait()
        server.close()
        for each in monitors:
            each.cancel()
        self.deployments.clear()
        for pod in self.pods.values():
            pod.delete(force=False)
        await asyncio.gather(*self.lives)
        for each in monitors:
            with suppress(asyncio.CancelledError):
                await each

    def running(self) -> set[Running]:
        """Return what the meter may charge for, which leaves out pods in their grace.

        It runs on the meter's thread, and asks the kernel, since this loop may be late to hear of an exit.
        """
        pods = [pod for pod in list(self.pods.values()) if not pod.status.terminating_since]
        mains = ((pod.spec.ref, pod.status.uid, pod.processes[0].container) for pod in pods)
        return {
            Running(f"{uid}/{container.pid}", ref.owner.id, ref.generation)
            for ref, uid, container in mains
            if container and ref.role == MAIN and is_alive(container.pid)
        }

    async def _converse(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        # Python 3.11 logs a handler that is cancelled at exit as a crash.
        with closing(writer), suppress(ConnectionError, msgspec.DecodeError, asyncio.CancelledError):
            request = msgspec.json.decode(await reader.readline(), type=protocol.Request)
            if isinstance(request, protocol.Watch):
                await self._watch(reader, writer)
                return
            if isinstance(request, protocol.HoldServices):
                await self._hold_services(request.uid, reader, writer)
                return
            if isinstance(request, protocol.FollowLogs):
                if output := self._output_of(request.uid, request.service):
                    await output.follow(request.lines, request.after, reader, writer)
                return
            try:
                _send(writer, await self._answer(request))
            except NoFreePort:
                _send(writer, protocol.NotTaken(NO_FREE_PORT, may_pass=True))

    async def _answer(self, request: protocol.Request) -> object:
        match request:
            case protocol.Create(spec) | protocol.Deploy(spec) if objection := self._objection(spec):
                return objection
            case protocol.Create(spec) if spec.ref.name not in self.pods:
                self._start(spec, self._choose_ports(spec, is_deployed=False))
            case protocol.LetThrough(uid):
                for pod in self._with_uid(uid):
                    pod.gate.set()
            case protocol.Deploy(spec):
                return list(self._deploy(spec).items())
            case protocol.Withdraw(ref):
                return self._withdraw(ref.name)
            case protocol.Deployments():
                return [each.spec.ref for each in self.deployments.values()]
            case protocol.Assign(uid, project):
                for pod in self._with_uid(uid):
                    pod.assign(project)
            case protocol.List(owner_id):
                return [pod.status for pod in self.pods.values() if owner_id in (None, pod.spec.ref.owner.id)]
            case protocol.Delete(uid, force):
                for pod in self._with_uid(uid):
                    pod.delete(force=force)
            case protocol.Logs(uid, lines, service):
                output = self._output_of(uid, service)
                return output.tail(lines) if output else ""
            case protocol.Execute(uid, command, line):
                for pod in self._with_uid(uid):
                    return await pod.processes[0].execute(command, line)
            case protocol.Freeze(uid, frozen):
                for pod in self._with_uid(uid):
                    pod.freeze(frozen)
            case protocol.CpuSeconds(uid):
                commands = (command for pod in self._with_uid(uid) for command in pod.processes)
                return cpu_seconds(each for command in commands for each in command.processes())
            case protocol.Describe():
                return self.machine.describe()
            case protocol.Examine():
                return self.machine.rights()
            case protocol.DescribeIsolation():
                return self.machine.engine.isolation
            case protocol.Cordon(closed, lasting):
                self.machine.door.set(closed=closed, lasting=lasting)
            case protocol.CreateVolume(id, size_gib):
                return self.machine.volumes.create(id, size_gib)
            case protocol.DeleteVolume(id):
                self.machine.volumes.delete(id)
            case protocol.ListVolumes():
                return self.machine.volumes.ids()
        return None

    def _deploy(self, spec: PodSpec) -> dict[str, int]:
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

    def _withdraw(self, name: str) -> bool:
        was_deployed = self.deployments.pop(name, None) is not None
        if was_deployed and (pod := self.pods.get(name)):
            pod.delete(force=False)
        return was_deployed

    def _start(self, spec: PodSpec, ports: dict[str, int]) -> None:
        pod = self.pods[spec.ref.name] = LocalPod(spec, ports, self.machine)
        life = asyncio.create_task(self._host(pod))
        self.lives.add(life)
        life.add_done_callback(self.lives.discard)

    async def _host(self, pod: LocalPod) -> None:
        try:
            await pod.live()
        finally:
            del self.pods[pod.spec.ref.name]
            self._report(pod.status)
        if deployment := self.deployments.get(pod.spec.ref.name):
            self._start(*deployment)

    def _objection(self, spec: PodSpec) -> protocol.NotTaken | None:
        """Return why the node takes no such pod now. Pods that free space are taken on a full disk too."""
        if rejection := self.machine.engine.rejection(spec):
            return protocol.NotTaken(rejection)
        is_new = spec.ref.name not in self.pods and spec.ref.name not in self.deployments
        if is_new and spec.ref.role not in CLEANING_ROLES and (shortage := self.disk.shortage()):
            return protocol.NotTaken(shortage.rstrip("."), may_pass=True)
        folders = self.machine.lasting_folders(spec) if is_new and spec.ref.role == MAIN else {}
        if objection := self.space.excess.objection(folders):
            return protocol.NotTaken(objection)
        return None

    def _with_uid(self, uid: str) -> Iterator[LocalPod]:
        return (pod for pod in self.pods.values() if pod.status.uid == uid)

    def _output_of(self, uid: str, service: str) -> Output | None:
        """Return the log of the pod's service, or with no name that of its main command."""
        processes = (process for pod in self._with_uid(uid) for process in pod.processes)
        return next((each.output for each in processes if each.program.name == service), None)

    def _choose_ports(self, spec: PodSpec, *, is_deployed: bool) -> dict[str, int]:
        given = {number for pod in self.pods.values() for number in pod.ports.values()}
        known = {port.name: port.outside for port in spec.ports}
        names = self.machine.engine.machine_ports(spec, is_deployed=is_deployed)
        return {name: self.ports.take(given, known.get(name)) for name in names}

    async def _watch(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        _send(writer, Notice([pod.status for pod in self.pods.values()], after_gap=True))
        self.watchers.add(writer)
        try:
            while not reader.at_eof() and not writer.is_closing():
                await asyncio.sleep(protocol.KEEPALIVE_S)
                _send(writer, Notice())
        finally:
            self.watchers.discard(writer)

    async def _hold_services(
        self, uid: str, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        with ExitStack() as holds:
            for pod in self._with_uid(uid):
                holds.enter_context(pod.held(only_services=True))
            _send(writer, None)
            await reader.read()

    def _report(self, status: Pod) -> None:
        for writer in self.watchers:
            _send(writer, Notice([status]))


async def _retry(monitor: Callable[[], Awaitable[None]]) -> None:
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
    if writer.transport.get_write_buffer_size() > MAX_UNREAD_BYTES:
        writer.transport.abort()  # A watcher that has stopped reading lists again when it comes back.
    elif not writer.is_closing():
        writer.write(msgspec.json.encode(message) + b"\n")
