"""The node process. Its pods end with it, and Kimo then recovers them as it would on a cluster."""

import asyncio
import itertools
import random
import shutil
import signal
import socket
from collections.abc import Iterator
from contextlib import closing, suppress
from pathlib import Path

import msgspec

from environments.runtime.local import memory, protocol
from environments.runtime.local.process import LocalPod, Machine
from environments.runtime.local.sandbox import Sandbox
from environments.runtime.pod import Pod
from environments.runtime.spec import PodSpec
from environments.runtime.workloads import Notice
from kimo.core.orphans import Ledger

# Below the range from which the kernel picks ports for outgoing connections.
PORTS = range(20000, 32000)
MEMORY_CHECK_S = 0.5
MAX_UNREAD_BYTES = 16 * 2**20


class Node:
    def __init__(self, sandbox: Sandbox, store: Path, state: Path) -> None:
        self.machine = Machine(sandbox, store, state / "files", Ledger(state / "pids"), self._report)
        self.pods: dict[str, LocalPod] = {}
        self.lives: set[asyncio.Task[None]] = set()
        self.watchers: set[asyncio.StreamWriter] = set()
        # In rotation, so that a route which is out of date meets a closed port rather than another pod.
        self.ports = itertools.islice(itertools.cycle(PORTS), random.randrange(len(PORTS)), None)

    async def serve(self, path: Path) -> None:
        self.machine.ledger.end_leftovers()
        shutil.rmtree(self.machine.scratch, ignore_errors=True)
        self.machine.scratch.mkdir()
        self.machine.store.mkdir(parents=True, exist_ok=True)
        self.machine.sandbox.hand_over(self.machine.store)
        stopping = asyncio.Event()
        for signum in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(signum, stopping.set)
        server = await asyncio.start_unix_server(
            self._converse, path, limit=protocol.MAX_LINE_BYTES, backlog=1024
        )
        path.chmod(0o600)
        policing = asyncio.create_task(self._police_memory())
        await stopping.wait()
        server.close()
        policing.cancel()
        for pod in self.pods.values():
            pod.delete(force=False)
        await asyncio.gather(*self.lives)

    async def _converse(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        # Python 3.11 logs a handler that is cancelled at exit as a crash.
        with closing(writer), suppress(ConnectionError, msgspec.DecodeError, asyncio.CancelledError):
            request = msgspec.json.decode(await reader.readline(), type=protocol.Request)
            if isinstance(request, protocol.Watch):
                await self._watch(reader, writer)
            else:
                _send(writer, self._answer(request))

    def _answer(self, request: protocol.Request) -> object:
        match request:
            case protocol.Create(spec):
                return self._create(spec)
            case protocol.List(owner_id):
                return [pod.status for pod in self.pods.values() if owner_id in (None, pod.spec.ref.owner.id)]
            case protocol.Delete(uid, force):
                for pod in self._with_uid(uid):
                    pod.delete(force=force)
            case protocol.Logs(uid, lines):
                return "".join(pod.output.tail(lines) for pod in self._with_uid(uid))
        return None

    def _create(self, spec: PodSpec) -> str | None:
        """Returns why not, if the pod can never be made."""
        if not spec.command:
            return "The local runtime does not pull images, so the template needs a command"
        if spec.ref.name not in self.pods:
            ports = {port.name: self._free_port() for port in spec.ports}
            pod = self.pods[spec.ref.name] = LocalPod(spec, ports, self.machine)
            life = asyncio.create_task(self._host(pod))
            self.lives.add(life)
            life.add_done_callback(self.lives.discard)
        return None

    async def _host(self, pod: LocalPod) -> None:
        try:
            await pod.live()
        finally:
            del self.pods[pod.spec.ref.name]
            self._report(pod.status)

    def _with_uid(self, uid: str) -> Iterator[LocalPod]:
        return (pod for pod in self.pods.values() if pod.status.uid == uid)

    def _free_port(self) -> int:
        given = {number for pod in self.pods.values() for number in pod.ports.values()}
        for number in itertools.islice(self.ports, len(PORTS)):
            with socket.socket() as trial, suppress(OSError):
                trial.bind(("", number))
                if number not in given:
                    return number
        raise OSError(f"Every port from {PORTS.start} to {PORTS.stop} is taken.")

    async def _watch(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        _send(writer, Notice([pod.status for pod in self.pods.values()], after_gap=True))
        self.watchers.add(writer)
        try:
            while not reader.at_eof() and not writer.is_closing():
                await asyncio.sleep(protocol.KEEPALIVE_S)
                _send(writer, Notice())
        finally:
            self.watchers.discard(writer)

    def _report(self, status: Pod) -> None:
        for writer in self.watchers:
            _send(writer, Notice([status]))

    async def _police_memory(self) -> None:
        while True:
            await asyncio.sleep(MEMORY_CHECK_S)
            if running := {pod.pid: pod for pod in self.pods.values() if pod.pid}:
                limits = {pid: pod.spec.limits.memory_mib for pid, pod in running.items()}
                for pid in await asyncio.to_thread(memory.over_limit, limits):
                    if running[pid].pid == pid:
                        running[pid].kill_for_memory()


def _send(writer: asyncio.StreamWriter, message: object) -> None:
    if writer.transport.get_write_buffer_size() > MAX_UNREAD_BYTES:
        writer.transport.abort()  # A watcher that has stopped reading lists again when it comes back.
    elif not writer.is_closing():
        writer.write(msgspec.json.encode(message) + b"\n")
