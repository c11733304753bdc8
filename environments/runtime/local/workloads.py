import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Collection, Generator, Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path

from environments.runtime.local import protocol
from environments.runtime.local.client import Client
from environments.runtime.log_lines import LogLines, split_lines
from environments.runtime.nodes import Host, Nodes
from environments.runtime.pod import Pod
from environments.runtime.spec import PodRef, PodSpec
from environments.runtime.volumes import Volumes
from environments.runtime.workloads import (
    EXEC_S,
    Declined,
    Isolation,
    Notice,
    Outcome,
    Rejected,
    RuntimeUnavailable,
)


class LocalWorkloads:
    def __init__(self, node_socket: Path) -> None:
        self.node = Client(node_socket)
        self.nodes: Nodes = LocalNodes(self.node)
        self.volumes: Volumes = LocalVolumes(self.node)

    def create(self, spec: PodSpec) -> None:
        if refusal := self.node.ask(protocol.Create(spec), protocol.NotTaken | None):
            raise _error(refusal)

    def let_through(self, pod: Pod) -> None:
        self.node.ask(protocol.LetThrough(pod.uid), None)

    def deploy(self, spec: PodSpec) -> dict[str, int]:
        answer = self.node.ask(protocol.Deploy(spec), Sequence[tuple[str, int]] | protocol.NotTaken)
        if isinstance(answer, protocol.NotTaken):
            raise _error(answer)
        return dict(answer)

    def withdraw(self, ref: PodRef) -> bool:
        return self.node.ask(protocol.Withdraw(ref), bool)

    def assign(self, pod: Pod, project: str) -> None:
        self.node.ask(protocol.Assign(pod.uid, project), None)

    def list(
        self, owner_id: str | None = None, *, ip: str = "", node: str = "", builders: bool = False
    ) -> Sequence[Pod]:
        pods = self.node.ask(protocol.List(owner_id), Sequence[Pod])
        return [pod for pod in pods if ip in ("", pod.ip) and node in ("", pod.node)]

    def delete(self, pod: Pod, *, force: bool = False) -> None:
        self.node.ask(protocol.Delete(pod.uid, force), None)

    def logs(self, pod: Pod, lines: int, service: str = "") -> str:
        return self.node.ask(protocol.Logs(pod.uid, lines, service), str)

    async def follow_logs(
        self, pod: Pod, service: str, lines: int | None, after: int
    ) -> AsyncGenerator[LogLines, None]:
        async with self.node.stream(protocol.FollowLogs(pod.uid, service, lines, after)) as reader:
            if not (header := await reader.readline()):  # The pod is gone.
                return
            offset, skipped = map(int, header.split())
            if skipped:
                yield [(offset, b"kimo: %d bytes of this log were dropped before they were read" % skipped)]
            async for batch in split_lines(_chunks(reader), offset):
                yield batch

    def execute(self, pod: Pod, command: Sequence[str], line: str) -> Outcome:
        if outcome := self.node.ask(protocol.Execute(pod.uid, [*command], line), Outcome | None, EXEC_S + 1):
            return outcome
        raise RuntimeUnavailable("The exec ended without a result.")

    def freeze(self, pod: Pod) -> bool:
        self.node.ask(protocol.Freeze(pod.uid, frozen=True), None)
        return True

    def thaw(self, pod: Pod, cpu: float) -> None:
        self.node.ask(protocol.Freeze(pod.uid, frozen=False), None)

    @contextmanager
    def holding_services(self, pod: Pod) -> Iterator[None]:
        with closing(self.node.answers(protocol.HoldServices(pod.uid), None)) as hold:
            next(hold)
            yield

    def cpu_seconds(self, pod: Pod) -> float | None:
        return self.node.ask(protocol.CpuSeconds(pod.uid), float)

    def confines_builders(self) -> bool:
        return not self.isolation().problem

    def isolation(self) -> Isolation:
        return self.node.ask(protocol.DescribeIsolation(), Isolation)

    def watch(self) -> Generator[Notice, None, None]:
        return self.node.answers(protocol.Watch(), Notice)

    def attachments(self, owner_id: str | None = None) -> Sequence[PodRef]:
        deployed = self.node.ask(protocol.Deployments(), Sequence[PodRef])
        return [ref for ref in deployed if owner_id in (None, ref.owner.id)]

    def release(self, ref: PodRef) -> None:
        pass  # The node keeps no policy and no secrets.


class LocalNodes:
    """There is one: this machine."""

    def __init__(self, node: Client) -> None:
        self.node = node

    def list(self, name: str = "") -> Sequence[Host]:
        host = self.node.ask(protocol.Describe(), Host)
        return [host] if name in ("", host.name) else []

    def cordon(self, host: Host, *, closed: bool) -> None:
        self.node.ask(protocol.Cordon(closed, lasting=True), None)

    def retire(self, host: Host) -> None:
        self.node.ask(protocol.Cordon(closed=True, lasting=False), None)

    def watch(self) -> Generator[str | None, None, None]:
        """It changes only when Kimo says so, or when it starts again, which ends this watch."""
        with closing(self.node.answers(protocol.Watch(), Notice)) as notices:
            for notice in notices:
                yield self.list()[0].name if notice.after_gap else None


class LocalVolumes:
    def __init__(self, node: Client) -> None:
        self.node = node

    def create(self, volume_id: str, size_gib: int) -> None:
        if refusal := self.node.ask(protocol.CreateVolume(volume_id, size_gib), str | None):
            raise Rejected(refusal)

    def delete(self, volume_id: str) -> None:
        self.node.ask(protocol.DeleteVolume(volume_id), None)

    def list(self, volume_id: str = "") -> Collection[str]:
        return {
            each for each in self.node.ask(protocol.ListVolumes(), Sequence[str]) if volume_id in ("", each)
        }


async def _chunks(reader: asyncio.StreamReader) -> AsyncIterator[bytes]:
    while chunk := await reader.read(2**16):
        yield chunk


def _error(answer: protocol.NotTaken) -> Declined | Rejected:
    return Declined(answer.cause) if answer.may_pass else Rejected(answer.cause)
