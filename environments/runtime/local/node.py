"""The node process. Its pods end with it, and Kimo then recovers them as it would on a cluster."""

import asyncio
import signal
from collections.abc import Iterator
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from typing import NamedTuple

import msgspec

from environments.runtime.local import police, protocol
from environments.runtime.local.disks import VolumeFolders, discard
from environments.runtime.local.door import Door
from environments.runtime.local.images import Images
from environments.runtime.local.machine import Machine
from environments.runtime.local.pod import LocalPod
from environments.runtime.local.ports import NoFreePort, Ports
from environments.runtime.local.sandbox import Sandbox
from environments.runtime.local.trees import is_alive
from environments.runtime.pod import Pod, Running
from environments.runtime.spec import MAIN, PodSpec
from environments.runtime.storage import GUEST_KITS
from environments.runtime.workloads import Notice
from kimo.core.orphans import Ledger

LOOK_S = 0.25
MAX_UNREAD_BYTES = 16 * 2**20
NEEDS_COMMAND = (
    "The local runtime runs only images that Kimo built, so the template and each service need a command"
)


class Deployment(NamedTuple):
    spec: PodSpec
    ports: dict[str, int]


class Node:
    def __init__(self, sandbox: Sandbox, store: Path, state: Path, public_host: str, ports: range) -> None:
        self.machine = Machine(
            sandbox=sandbox,
            store=store,
            volumes=VolumeFolders(store.with_name("volumes"), sandbox.hand_over),
            images=Images(state / "images", sandbox, self._images_in_use),
            scratch=state / "files",
            ledger=Ledger(state / "pids"),
            door=Door(state / "cordoned"),
            report=self._report,
            public_host=public_host,
        )
        self.pods: dict[str, LocalPod] = {}
        self.deployments: dict[str, Deployment] = {}
        self.lives: set[asyncio.Task[None]] = set()
        self.watchers: set[asyncio.StreamWriter] = set()
        self.ports = Ports(ports)

    async def serve(self, path: Path) -> None:
        self.machine.ledger.end_leftovers()
        discard(self.machine.scratch)
        self.machine.scratch.mkdir(exist_ok=True)
        for folder in (self.machine.store, self.machine.store / GUEST_KITS):
            folder.mkdir(parents=True, exist_ok=True)
            self.machine.sandbox.hand_over(folder)
        stopping = asyncio.Event()
        for signum in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(signum, stopping.set)
        server = await asyncio.start_unix_server(
            self._converse, path, limit=protocol.MAX_LINE_BYTES, backlog=1024
        )
        path.chmod(0o600)
        policing = [
            asyncio.create_task(watch(self.pods.values()))
            for watch in (police.watch_memory, police.watch_disks)
        ]
        await stopping.wait()
        server.close()
        for each in policing:
            each.cancel()
        self.deployments.clear()
        for pod in self.pods.values():
            pod.delete(force=False)
        await asyncio.gather(*self.lives)

    def running(self) -> set[Running]:
        """For the meter's thread. It asks the kernel, since this loop may be late to hear of an exit."""
        mains = ((pod.spec.ref, pod.status.uid, pod.processes[0].pid) for pod in list(self.pods.values()))
        return {
            Running(f"{uid}/{pid}", ref.owner.id, ref.generation)
            for ref, uid, pid in mains
            if pid and ref.role == MAIN and is_alive(pid)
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
            try:
                _send(writer, await self._answer(request))
            except NoFreePort:
                _send(writer, protocol.NO_FREE_PORT)

    async def _answer(self, request: protocol.Request) -> object:
        match request:
            case protocol.Create(spec) | protocol.Deploy(spec) if not all(
                program.command or spec.runs_built(program) for program in (spec.main, *spec.services)
            ):
                return NEEDS_COMMAND
            case protocol.Create(spec) if spec.ref.name not in self.pods:
                self._start(spec, self._choose_ports(spec))
            case protocol.LetThrough(uid):
                for pod in self._with_uid(uid):
                    pod.gate.set()
            case protocol.Deploy(spec):
                return self._deploy(spec)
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
                return "".join(pod.logs(lines, service) for pod in self._with_uid(uid))
            case protocol.Execute(uid, command, line):
                for pod in self._with_uid(uid):
                    return await pod.processes[0].execute(command, line)
            case protocol.Freeze(uid, frozen):
                for pod in self._with_uid(uid):
                    pod.freeze(frozen)
            case protocol.Describe():
                return self.machine.describe()
            case protocol.Examine():
                return self.machine.rights()
            case protocol.ConfinesBuilders():
                return self.machine.sandbox.has_user_namespaces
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
            self.deployments[name] = Deployment(spec, old.ports if old else self._choose_ports(spec))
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

    def _images_in_use(self) -> list[str]:
        return [pod.spec.image for pod in self.pods.values()]

    def _with_uid(self, uid: str) -> Iterator[LocalPod]:
        return (pod for pod in self.pods.values() if pod.status.uid == uid)

    def _choose_ports(self, spec: PodSpec) -> dict[str, int]:
        given = {number for pod in self.pods.values() for number in pod.ports.values()}
        known = {port.name: port.outside for port in spec.ports}
        return {name: self.ports.take(given, known.get(name)) for name in spec.port_numbers}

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
                holds.enter_context(pod.services_held())
            _send(writer, None)
            await reader.read()

    def _report(self, status: Pod) -> None:
        for writer in self.watchers:
            _send(writer, Notice([status]))


def _send(writer: asyncio.StreamWriter, message: object) -> None:
    if writer.transport.get_write_buffer_size() > MAX_UNREAD_BYTES:
        writer.transport.abort()  # A watcher that has stopped reading lists again when it comes back.
    elif not writer.is_closing():
        writer.write(msgspec.json.encode(message) + b"\n")
