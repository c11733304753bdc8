"""The interface that both runtimes implement, and one contract suite tests."""

from collections.abc import AsyncGenerator, Generator, Sequence
from contextlib import AbstractContextManager
from typing import Protocol

from msgspec import Struct

from environments.runtime.log_lines import LogLines
from environments.runtime.nodes import Nodes
from environments.runtime.pod import Pod
from environments.runtime.spec import PodRef, PodSpec
from environments.runtime.volumes import Volumes
from kimo.core.errors import Invalid, Unavailable

MAX_LOG_BYTES = 2**20
MAX_EXEC_BYTES = 2**16
EXEC_S = 15


class RuntimeUnavailable(Unavailable):
    """The runtime did not answer, or not now. This proves nothing about any pod."""

    code = "runtime_unavailable"


class Declined(RuntimeUnavailable):
    """The runtime will not make the pod until its operator acts, as with a full quota."""


class Rejected(Invalid):
    """The pod cannot be made as specified, and asking again will not help."""


class Notice(Struct, frozen=True):
    """Pods that changed. With none, it says only that the watch still works."""

    pods: list[Pod] = []
    after_gap: bool = False
    """Changes may have been missed before this notice."""


class Outcome(Struct, frozen=True):
    succeeded: bool
    output: str


class Isolation(Struct, frozen=True):
    """Where a runtime falls short on its machines. With every field empty, it does all that a spec says."""

    problem: str = ""
    """Why pods are not isolated at all."""
    remedy: str = ""
    is_optional: bool = False
    """Whether the operator lets any code run in spite of `problem`."""
    one_user: str = ""
    """If a container can have only one user, a sentence on how to get more."""
    no_egress: str = ""
    """Why no pod has a way out to the network."""

    @property
    def rejection(self) -> str:
        """The message for a workload that does not run because of `problem`."""
        override = "Or set KIMO_ISOLATION=optional, to let workloads run with all of Kimo's own rights"
        return f"Only the demos can run, because {self.problem}. {self.remedy}. {override}"

    @property
    def summary(self) -> str:
        """One line for the operator."""
        if self.problem and self.is_optional:
            return (
                f"NONE. Workloads run with all of Kimo's own rights, because {self.problem}. {self.remedy}."
            )
        if self.problem:
            return f"NONE. {self.rejection}."
        egress = self.no_egress and f"Pods have no way out to the network, because {self.no_egress}"
        return (
            ". ".join(
                filter(None, ["Rootless containers, each pod with its own network", self.one_user, egress])
            )
            + "."
        )


class Workloads(Protocol):
    """Any call may raise RuntimeUnavailable, and any may be repeated."""

    nodes: Nodes
    volumes: Volumes

    def create(self, spec: PodSpec) -> None:
        """Make the pod, after what it needs. A pod that already has the name is left as it is."""

    def let_through(self, pod: Pod) -> None:
        """Open the gate of this very pod, never of a later one of its name."""

    def deploy(self, spec: PodSpec) -> dict[str, int]:
        """Keep one such pod until `withdraw`. A later generation replaces it, and an earlier one does not.

        Returns the number at which each public port is reached on the pod's node.
        """

    def withdraw(self, ref: PodRef) -> bool:
        """Undo `deploy`. Its pod ends, and no other takes its place. Returns whether it was deployed."""

    def assign(self, pod: Pod, project: str) -> None:
        """Label a running pod with the project that has claimed it."""

    def list(
        self, owner_id: str | None = None, *, ip: str = "", node: str = "", builders: bool = False
    ) -> Sequence[Pod]:
        """This installation's pods, or those of one owner, address or node, as they are now, in one call.

        Builders may be kept apart, where no watch sees them, and it takes another call to be sure of them.
        """

    def delete(self, pod: Pod, *, force: bool = False) -> None:
        """End this very pod, never a later one of its name. `force` does not wait for its node."""

    def logs(self, pod: Pod, lines: int, service: str = "") -> str:
        """The end of its output or a service's, or nothing if it has not run."""

    def follow_logs(
        self, pod: Pod, service: str, lines: int | None, after: int
    ) -> AsyncGenerator[LogLines, None]:
        """Yield the log's last `lines`, or with None all past the cursor `after`, and then each new line.

        It ends with the pod, and may end sooner. To go on, call it again with the last cursor.
        """

    def execute(self, pod: Pod, command: Sequence[str], line: str) -> Outcome:
        """Run a brief command beside the main one, with a line for its input. The spec must allow it."""

    def freeze(self, pod: Pod) -> bool:
        """Take its CPU away, in a way that the pod cannot undo. Returns whether that is all of it."""

    def thaw(self, pod: Pod, cpu: float) -> None:
        """The pod stays `frozen` until its node has room."""

    def holding_services(self, pod: Pod) -> AbstractContextManager[None]:
        """Keeps still what the pod's guest cannot stop itself, until the block or this process ends."""

    def cpu_seconds(self, pod: Pod) -> float | None:
        """Return the CPU time that its processes have used, or None where only its guest can tell."""

    def confines_builders(self) -> bool:
        """Whether a builder's pod gets a user namespace. Without one, its root is the machine's."""

    def isolation(self) -> Isolation:
        """Return where the runtime falls short of isolating pods as their specs ask."""

    def watch(self) -> Generator[Notice, None, None]:
        """Yield at least every ten seconds. A pod that has vanished is reported as terminating."""

    def attachments(self, owner_id: str | None = None) -> Sequence[PodRef]:
        """For whom the runtime keeps things that outlive a pod, such as a policy or a deployment.

        Those of builders are found only among everyone's.
        """

    def release(self, ref: PodRef) -> None:
        """Remove those things. Only for a name that will not have a pod again soon."""
