"""The interface to pods, which both runtimes implement and one contract suite tests."""

from collections.abc import AsyncGenerator, Generator, Sequence
from contextlib import AbstractContextManager
from typing import Protocol

from msgspec import Struct, field

from environments.runtime.egress import Egress
from environments.runtime.log_lines import LogLines
from environments.runtime.nodes import RuntimeNodes
from environments.runtime.pod import Pod
from environments.runtime.spec import DebugContainer, PodRef, PodSpec
from environments.runtime.volumes import RuntimeVolumes
from kimo.core.errors import Invalid, Unavailable

MAX_LOG_BYTES = 2**20
MAX_EXEC_BYTES = 2**16
EXEC_TIMEOUT_S = 15


class RuntimeUnavailable(Unavailable):
    """The runtime did not answer, or cannot serve the call now. This proves nothing about any pod."""

    code = "runtime_unavailable"


class NeedsOperator(RuntimeUnavailable):
    """The call will fail until the operator fixes something, such as a full quota or a missing permission."""


class SpecRejected(Invalid):
    """The pod or volume cannot be created as specified, and a retry will not help."""


class PodEvent(Struct, frozen=True):
    """Pods that have changed. An event with no pods is a keep-alive of the watch."""

    pods: list[Pod] = []
    is_resync: bool = field(default=False, name="after_gap")
    """Whether it lists all pods, because earlier changes may have been missed."""


class ExecResult(Struct, frozen=True):
    succeeded: bool
    output: str


class Isolation(Struct, frozen=True):
    """What a runtime cannot do on its machines. With every field empty, it does all that a spec says."""

    problem: str = ""
    """Why pods are not isolated at all."""
    fix: str = field(default="", name="remedy")
    is_optional: bool = False
    """Whether the operator lets any code run in spite of `problem`."""
    single_user_hint: str = field(default="", name="one_user")
    """If a container can have only one user, a sentence on how to get more."""
    egress_problem: str = field(default="", name="no_egress")
    """Why no pod can reach the network."""
    is_network_only: bool = False
    """Whether `problem` leaves pods in their containers, and only opens the network to them."""

    @property
    def demos_only_message(self) -> str:
        """Return the error message for a workload that does not run because of `problem`."""
        override = "Or set KIMO_ISOLATION=optional, to let workloads run with all of Kimo's own rights"
        return f"Only the demos can run, because {self.problem}. {self.fix}. {override}"

    @property
    def summary(self) -> str:
        """Return one line that tells the operator how pods are isolated, and how to fix what is missing."""
        if self.is_network_only:
            whose = "" if self.is_optional else " Only the operator's own organization can run workloads."
            risk = "Workloads can reach each other and the cluster's network, whatever their `egress` is"
            return f"{risk}, because {self.problem}.{whose} {self.fix}."
        if self.problem and self.is_optional:
            risk = "Workloads run with all of Kimo's own rights"
            return f"NONE. {risk}, because {self.problem}. {self.fix}."
        if self.problem:
            return f"NONE. {self.demos_only_message}."
        egress = self.egress_problem and f"Pods have no way out to the network, because {self.egress_problem}"
        sentences = ["Rootless containers, each pod with its own network", self.single_user_hint, egress]
        return ". ".join(filter(None, sentences)) + "."


class Workloads(Protocol):
    """A runtime's pods. Every call is safe to repeat, and may raise RuntimeUnavailable.

    A call that changes a Pod acts on that uid only, never on a later pod with the same name.
    """

    nodes: RuntimeNodes
    volumes: RuntimeVolumes

    def create(self, spec: PodSpec) -> None:
        """Create the pod unless one has its name. Raises SpecRejected or NeedsOperator."""

    def ungate(self, pod: Pod) -> None:
        """Remove the scheduling gate of a pod that was created `gated`, so that it can get a node."""

    def deploy(self, spec: PodSpec) -> dict[str, int]:
        """Keep one such pod running until `undeploy`, and return each public port's number on the node.

        Only a later generation replaces the deployed spec. Raises as `create` does.
        """

    def undeploy(self, ref: PodRef) -> bool:
        """Delete a deployment and its pod, and return whether the deployment existed."""

    def set_project(self, pod: Pod, project: str) -> None:
        """Label a running pod with the project that has claimed it."""

    def set_egress(self, pod: Pod, allowed: Egress) -> None:
        """Replace what a pod may reach, within its spec's `egress_limit`. Its status then shows that."""

    def list(
        self, owner_id: str | None = None, *, ip: str = "", node: str = "", builders: bool = False
    ) -> Sequence[Pod]:
        """Return this installation's pods, or those of one owner, address or node, with one uncached call.

        Builders may be in another namespace, which no watch sees. `builders` includes it, for a second call.
        """

    def delete(self, pod: Pod, *, force: bool = False) -> None:
        """Begin to delete the pod. With `force`, it has no grace period, and its node is not waited for."""

    def logs(self, pod: Pod, lines: int, service: str = "") -> str:
        """Return the last lines of the main command's or a service's log, or "" if that has not run."""

    def follow_logs(
        self, pod: Pod, service: str, lines: int | None, after: int
    ) -> AsyncGenerator[LogLines, None]:
        """Yield the log's last `lines`, or with None all past the cursor `after`, and then each new line.

        It ends with the pod, and may end sooner. To go on, call it again with the last cursor.
        """

    def execute(self, pod: Pod, command: Sequence[str], line: str) -> ExecResult:
        """Run a brief command in the main container, with `line` as its stdin. The spec must allow exec."""

    def add_debug_container(self, pod: Pod, container: DebugContainer) -> None:
        """Start the container in a running pod that allows debugging, unless that has had one of this name.

        Its outcome appears in the pod's `debug_containers`. Raises SpecRejected or NeedsOperator.
        """

    def freeze(self, pod: Pod) -> bool:
        """Take CPU away from the pod, in a way that it cannot undo. Return whether it is left with none."""

    def thaw(self, pod: Pod, cpu: float) -> None:
        """Give a frozen pod that much CPU again. It stays `frozen` until its node has room."""

    def pause_services(self, pod: Pod) -> AbstractContextManager[None]:
        """Pause the services that the pod's guest cannot signal, until the block or this process ends."""

    def cpu_seconds(self, pod: Pod) -> float | None:
        """Return the CPU time that the pod's processes have used, or None where only its guest can tell."""

    def confines_builders(self) -> bool:
        """Return whether a builder's pod gets a user namespace. Without one, its root is the machine's."""

    def isolation(self) -> Isolation:
        """Return where the runtime falls short of isolating pods as their specs ask."""

    def watch(self, *, probes_readiness: bool = True) -> Generator[PodEvent, None, None]:
        """Yield all pods, then each change, at least every 10 s. A deleted pod is reported as terminating.

        With `probes_readiness`, a runtime that is slow to find new pods ready is helped to do so meanwhile.
        """

    def list_attachments(self, owner_id: str | None = None) -> Sequence[PodRef]:
        """Return the refs that have attachments: objects that outlive a pod, such as a policy or deployment.

        Those of builders are included only with no `owner_id`.
        """

    def release(self, ref: PodRef) -> None:
        """Delete the ref's network policy and secrets. Call it only if no pod will have that name soon."""
