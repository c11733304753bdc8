import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Collection, Generator, Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path

from environments.runtime.egress import Egress
from environments.runtime.egress_filter.refusals import Refusal
from environments.runtime.local import protocol
from environments.runtime.local.client import NodeClient
from environments.runtime.log_lines import LogLines, split_lines
from environments.runtime.nodes import NodeInfo, RuntimeNodes
from environments.runtime.pod import Pod
from environments.runtime.spec import DebugContainer, PodRef, PodSpec
from environments.runtime.volumes import RuntimeVolumes
from environments.runtime.workloads import (
    EXEC_TIMEOUT_S,
    ExecResult,
    Isolation,
    NeedsOperator,
    PodEvent,
    RuntimeUnavailable,
    SpecRejected,
)

MEASURE_TIMEOUT_S = 600
SET_EGRESS_TIMEOUT_S = 20


class LocalWorkloads:
    """The Workloads interface, as requests to the local node's socket."""

    def __init__(self, node_socket: Path) -> None:
        self.node = NodeClient(node_socket)
        self.nodes: RuntimeNodes = LocalNodes(self.node)
        self.volumes: RuntimeVolumes = LocalVolumes(self.node)

    def create(self, spec: PodSpec) -> None:
        if response := self.node.call(protocol.Create(spec), protocol.NotCreated | None):
            raise _to_exception(response)

    def ungate(self, pod: Pod) -> None:
        self.node.call(protocol.Ungate(pod.uid), None)

    def deploy(self, spec: PodSpec) -> dict[str, int]:
        """Have the node keep one such pod running, and return the number of each public port."""
        response = self.node.call(protocol.Deploy(spec), Sequence[tuple[str, int]] | protocol.NotCreated)
        if isinstance(response, protocol.NotCreated):
            raise _to_exception(response)
        return dict(response)

    def undeploy(self, ref: PodRef) -> bool:
        return self.node.call(protocol.Undeploy(ref), bool)

    def set_project(self, pod: Pod, project: str) -> None:
        self.node.call(protocol.SetProject(pod.uid, project), None)

    def set_egress(self, pod: Pod, allowed: Egress) -> None:
        if problem := self.node.call(protocol.SetEgress(pod.uid, allowed), str | None, SET_EGRESS_TIMEOUT_S):
            raise RuntimeUnavailable(f"The pod's egress cannot be changed: {problem}")

    def take_refusals(self) -> Generator[Sequence[Refusal], None, None]:
        """Yield each second what the pods' egress filters have refused, and no other caller has been told."""
        return self.node.iter_responses(protocol.TakeRefusals(), Sequence[Refusal])

    def list(
        self, owner_id: str | None = None, *, ip: str = "", node: str = "", builders: bool = False
    ) -> Sequence[Pod]:
        pods = self.node.call(protocol.ListPods(owner_id), Sequence[Pod])
        return [pod for pod in pods if ip in ("", pod.ip) and node in ("", pod.node)]

    def delete(self, pod: Pod, *, force: bool = False) -> None:
        self.node.call(protocol.Delete(pod.uid, force), None)

    def logs(self, pod: Pod, lines: int, service: str = "") -> str:
        return self.node.call(protocol.Logs(pod.uid, lines, service), str)

    async def follow_logs(
        self, pod: Pod, service: str, lines: int | None, after: int
    ) -> AsyncGenerator[LogLines, None]:
        """Yield batches of the log's lines as they come, after a line on any bytes that the node dropped."""
        async with self.node.open_stream(protocol.FollowLogs(pod.uid, service, lines, after)) as reader:
            if not (header := await reader.readline()):  # The pod is gone.
                return
            offset, skipped = map(int, header.split())
            if skipped:
                yield [(offset, b"kimo: %d bytes of this log were dropped before they were read" % skipped)]
            async for batch in split_lines(_read_chunks(reader), offset):
                yield batch

    def execute(self, pod: Pod, command: Sequence[str], line: str) -> ExecResult:
        request = protocol.Execute(pod.uid, [*command], line)
        if result := self.node.call(request, ExecResult | None, EXEC_TIMEOUT_S + 1):
            return result
        raise RuntimeUnavailable("The exec ended without a result.")

    def add_debug_container(self, pod: Pod, container: DebugContainer) -> None:
        self.node.call(protocol.AddDebugContainer(pod.uid, container), None)

    def freeze(self, pod: Pod) -> bool:
        """Have the node stop all of the pod's processes. Return True, since that leaves it no CPU."""
        self.node.call(protocol.Freeze(pod.uid, frozen=True), None)
        return True

    def thaw(self, pod: Pod, cpu: float) -> None:
        self.node.call(protocol.Freeze(pod.uid, frozen=False), None)

    @contextmanager
    def pause_services(self, pod: Pod) -> Iterator[None]:
        """Have the node keep the pod's services stopped until the block or this process ends."""
        with closing(self.node.iter_responses(protocol.PauseServices(pod.uid), None)) as responses:
            next(responses)
            yield

    def cpu_seconds(self, pod: Pod) -> float | None:
        return self.node.call(protocol.CpuSeconds(pod.uid), float)

    def measure_folders(self, paths: Sequence[str]) -> dict[str, int]:
        """Return the bytes that each of these folders of the workspace store takes. A missing one takes 0."""
        sizes = self.node.call(protocol.MeasureFolders([*paths]), list[int], MEASURE_TIMEOUT_S)
        return dict(zip(paths, sizes, strict=True))

    def confines_builders(self) -> bool:
        """Return whether the node runs pods in containers, which gives builders a user namespace."""
        return not self.isolation().problem

    def isolation(self) -> Isolation:
        return self.node.call(protocol.DescribeIsolation(), Isolation)

    def watch(self, *, probes_readiness: bool = True) -> Generator[PodEvent, None, None]:
        return self.node.iter_responses(protocol.WatchPods(), PodEvent)

    def list_attachments(self, owner_id: str | None = None) -> Sequence[PodRef]:
        deployed = self.node.call(protocol.ListDeployments(), Sequence[PodRef])
        return [ref for ref in deployed if owner_id in (None, ref.owner.id)]

    def release(self, ref: PodRef) -> None:
        """Do nothing, since the node keeps no policy and no secrets."""


class LocalNodes:
    """The RuntimeNodes interface. The only node is this machine."""

    def __init__(self, node: NodeClient) -> None:
        self.node = node

    def list(self, name: str = "") -> Sequence[NodeInfo]:
        host = self.node.call(protocol.Describe(), NodeInfo)
        return [host] if name in ("", host.name) else []

    def cordon(self, host: NodeInfo, *, cordoned: bool) -> None:
        self.node.call(protocol.Cordon(cordoned, persist=True), None)

    def retire(self, host: NodeInfo) -> None:
        """Cordon the node until its process is restarted."""
        self.node.call(protocol.Cordon(cordoned=True, persist=False), None)

    def watch(self) -> Generator[str | None, None, None]:
        """Yield the node's name, then keep-alives. Only Kimo changes it, or a restart, which ends this."""
        with closing(self.node.iter_responses(protocol.WatchPods(), PodEvent)) as events:
            for event in events:
                yield self.list()[0].name if event.is_resync else None


class LocalVolumes:
    def __init__(self, node: NodeClient) -> None:
        self.node = node

    def create(self, volume_id: str, size_gib: int) -> None:
        if error := self.node.call(protocol.CreateVolume(volume_id, size_gib), str | None):
            raise SpecRejected(error)

    def delete(self, volume_id: str) -> None:
        self.node.call(protocol.DeleteVolume(volume_id), None)

    def list(self, volume_id: str = "") -> Collection[str]:
        ids = self.node.call(protocol.ListVolumes(), Sequence[str])
        return {each for each in ids if volume_id in ("", each)}

    def delete_workspace(self, workspace_id: str) -> None:
        """Do nothing, since every workspace here is on the shared volume."""

    def list_workspaces(self) -> Collection[str]:
        return ()


async def _read_chunks(reader: asyncio.StreamReader) -> AsyncIterator[bytes]:
    while chunk := await reader.read(2**16):
        yield chunk


def _to_exception(response: protocol.NotCreated) -> NeedsOperator | SpecRejected:
    return NeedsOperator(response.cause) if response.is_transient else SpecRejected(response.cause)
