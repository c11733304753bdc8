"""The status of a pod. Both runtimes report it in Kubernetes's terms."""

from collections.abc import Sequence
from datetime import datetime
from enum import StrEnum
from typing import NamedTuple

from msgspec import Struct, field
from msgspec.structs import replace

from environments.runtime.spec import PodRef

PULL_ERROR_REASONS = {"ErrImagePull", "ImagePullBackOff", "InvalidImageName", "ErrImageNeverPull"}
# Rate limits and brief outages of a registry. The kubelet retries, and is likely to succeed.
TRANSIENT_PULL_ERRORS = (
    *("qps exceeded", "toomanyrequests", "too many requests", "connection reset", "unexpected eof"),
    *("internal server error", "bad gateway", "service unavailable", "gateway time"),
    *("i/o timeout", "handshake timeout", "deadline exceeded", "context canceled"),
)
START_ERROR_REASONS = {"StartError", "ContainerCannotRun"}
EXIT_REASONS = {"Error", "OOMKilled", "Completed", "RunContainerError", *START_ERROR_REASONS}
GATED_REASON = "SchedulingGated"
NORMAL_REASONS = {"", "ContainerCreating", "PodInitializing"}


class Phase(StrEnum):
    PENDING = "Pending"
    RUNNING = "Running"
    SUCCEEDED = "Succeeded"
    FAILED = "Failed"


class PodAddress(NamedTuple):
    """Where a pod of the object `owner_id` is reached."""

    owner_id: str
    ip: str
    ports: frozenset[tuple[str, int]]


class DebugContainerStatus(Struct, frozen=True):
    name: str
    error: str | None = None
    """None until the container has ended or is known never to start. Empty if it has succeeded."""


class Pod(Struct, frozen=True, kw_only=True):
    """A pod as its runtime reports it. The serialized names are part of the local node's protocol."""

    ref: PodRef
    uid: str
    name: str = ""
    """`ref.name`, with a suffix if the runtime created the pod for a deployment."""
    created_at: datetime
    phase: Phase = Phase.PENDING
    node: str = ""
    node_address: str = ""
    ip: str = ""
    ports: dict[str, int] = {}
    guest_address: str = ""
    """If `ip` and `ports` are relayed to the pod, the address at which its guest listens inside."""
    shares_ip: bool = False
    """Whether pods are told apart by their ports alone."""
    shares_pids: bool = False
    """Whether the pod's processes can see those of the machine."""
    frozen: bool = False
    """Whether a freeze has been asked for, or has not been undone yet."""
    freeze_problem: str = ""
    """Why a `frozen` pod may still have its CPU, as a sentence for users. Empty if it is known not to."""
    loses_workspace: bool = False
    """Whether the workspace is on the node's disk, and is removed with the pod."""
    allows_debugging: bool = False
    allows_exec: bool = False
    """Whether a pod that allows debugging is made for running commands. Only Kubernetes has such pods."""
    egress: bool | tuple[str, ...] | None = None
    """What it may reach now. It may be None if that has no host names and cannot be changed."""
    debug_containers: tuple[DebugContainerStatus, ...] = ()
    """The debug containers that have been added to the pod, oldest first."""
    grace_s: int = 0
    awaited_snapshot: str = field(default="", name="awaits")
    """The id of the snapshot that the running init container waits to be sent."""
    init_error: str = field(default="", name="prelude_error")
    unknown_volumes: dict[str, tuple[str, ...]] = {}
    """The VOLUME folders that its spec lacked, by program. Such a pod never starts, and must be replaced."""
    progress: str = ""
    """How far the pull of an image has come."""
    warning: str = ""
    """What the pod lacks although it runs, such as egress."""
    failure_hint: str = ""
    """A likely cause, to be shown if one of the pod's commands fails."""
    over_limit: bool = False
    """Whether the local runtime evicted the pod for exceeding a limit, which `message` names."""
    ready: bool = False
    services: tuple[str, ...] = ()
    service: str = ""
    """The service that the fields below are about. Empty for the main command."""
    restarts: int = 0
    reason: str = ""
    message: str = ""
    exit_code: int | None = None
    """This field and the next two describe the container's last exit."""
    start_error: str = ""
    out_of_memory: bool = False
    terminating_since: datetime | None = None

    @property
    def address(self) -> PodAddress:
        return PodAddress(self.ref.owner.id, self.ip, frozenset(self.ports.items()))

    @property
    def ended(self) -> bool:
        return self.phase in (Phase.SUCCEEDED, Phase.FAILED)

    @property
    def ended_or_terminating(self) -> bool:
        return self.ended or self.terminating_since is not None

    @property
    def serving(self) -> bool:
        return self.ready and bool(self.ip) and not self.ended_or_terminating

    @property
    def is_running(self) -> bool:
        """Return whether the command runs and has an address, whatever its readiness check says."""
        is_up = self.phase == Phase.RUNNING and not (self.terminating_since or self.crash_looping)
        return is_up and bool(self.ip)

    @property
    def has_run_command(self) -> bool:
        """Return whether the workspace is known to have been prepared, and a command to have started."""
        has_exited = self.reason in EXIT_REASONS and not (self.start_error or self.terminating_since)
        return not self.init_error and (self.phase == Phase.RUNNING or has_exited)

    @property
    def has_problem(self) -> bool:
        """Return whether the pod is not ready for some other reason than a normal first start."""
        return not self.ready and (self.reason not in NORMAL_REASONS or self.restarts > 0)

    @property
    def gated(self) -> bool:
        return self.reason == GATED_REASON

    @property
    def evicted(self) -> bool:
        return self.reason == "Evicted"

    @property
    def out_of_disk(self) -> bool:
        """Return whether a kubelet evicted the pod for its own disk limit, not for the node's shortage."""
        return self.evicted and "local" in self.message and "storage" in self.message

    @property
    def failed_by_node(self) -> bool:
        """Return whether the pod failed because its node rejected it, shut down or ran out of resources."""
        is_command_fault = self.reason in {"", "CreateContainerError", *EXIT_REASONS}
        return self.phase == Phase.FAILED and not (is_command_fault or self.out_of_disk or self.over_limit)

    @property
    def can_receive_snapshot(self) -> bool:
        """Return whether the init container waits for a snapshot, at an address that it can be sent to."""
        return bool(self.awaited_snapshot and self.ip) and not self.ended_or_terminating

    @property
    def cannot_start(self) -> bool:
        """Return whether the image, the command or the init container has an error that no retry fixes."""
        is_transient = any(text in self.message.lower() for text in TRANSIENT_PULL_ERRORS)
        if self.init_error or (self.reason in PULL_ERROR_REASONS and not is_transient):
            return True
        if self.reason == "FailedCreatePodSandBox":  # Its other causes, such as a lack of addresses, pass.
            return any(text in self.message.lower() for text in ("support user namespaces", "spec.hostusers"))
        if self.reason == "CreateContainerError":  # Its other causes, such as a timeout, may be transient.
            return "no command specified" in self.message or (self.ended and bool(self.start_error))
        return "no command specified" in self.start_error

    @property
    def crash_looping(self) -> bool:
        # Between two back-offs a kubelet reports the exit, not the loop.
        return self.reason == "CrashLoopBackOff" or (self.reason in EXIT_REASONS and self.restarts > 0)

    def has_address(self, ip: str, ports: dict[str, int]) -> bool:
        """Return whether traffic sent to that IP, at any of those ports, could reach this pod."""
        return self.ip == ip and not (self.shares_ip and set(ports.values()).isdisjoint(self.ports.values()))

    def describe_status(self) -> str:
        """Return a sentence for users on the pod's status. It names the service that is not ready, if any."""
        suffix = f", in the service {self.service}" if self.service and not self.ready else ""
        return self._status_sentence() + suffix

    def _status_sentence(self) -> str:
        """Return the most important fact about the pod's status, as a sentence with no final full stop."""
        cause = ": ".join(filter(None, [self.reason, self.message]))
        if self.terminating_since:
            return "The pod is terminating"
        if self.ready:
            return ". ".join(filter(None, ["The pod is ready", self.warning]))
        if self.reason in PULL_ERROR_REASONS:
            return f"The image cannot be pulled ({cause})"
        if self.gated:
            return "The pod waits to be given a node"
        if self.reason == "Unschedulable":
            return f"No node can take the pod ({cause})"
        if self.over_limit:
            return self.message
        if self.evicted:
            return f"The pod was evicted ({self.message})"
        if self.init_error:
            return f"Its workspace cannot be prepared: {self.init_error}"
        if self.start_error:
            return f"The command cannot be started ({self.start_error})"
        if self.out_of_memory:
            return "The command ran out of memory (OOMKilled)"
        if self.exit_code is not None and self.reason in {"", "CrashLoopBackOff", *EXIT_REASONS}:
            loop = " and keeps doing so (CrashLoopBackOff)" if self.crash_looping else ""
            hint = f". {self.failure_hint}" if self.exit_code and self.failure_hint else ""
            return f"The command exited with code {self.exit_code}{loop}{hint}"
        if self.has_problem or self.ended:
            return f"The pod {'has ended' if self.ended else 'is not running'} ({cause or self.phase})"
        if self.phase == Phase.RUNNING:
            return "The command runs, but does not pass its readiness check"
        if self.awaited_snapshot:
            return f"Its files are being restored from {self.awaited_snapshot}"
        return self.progress or "The pod is being set up"


class RunningCommand(Struct, frozen=True):
    """A pod's main command that its node sees running. The meter charges for these."""

    process: str
    """An id that differs after any restart."""
    owner_id: str
    generation: int


class PodUsage(Struct, frozen=True):
    """What a workload's pod uses now, in all of its containers. A figure is None if its node cannot tell."""

    owner_id: str
    generation: int
    cpu: float | None
    """In cores, averaged over the last few seconds."""
    memory_bytes: int | None
    disk_bytes: int | None
    """A kubelet leaves out a workspace that is on the shared volume. The local node includes it."""


def summarize_init_error(output: str, exit_code: int) -> str:
    """Return the last line of a failed init container's output, or with none, a sentence on its exit."""
    return output.strip().rpartition("\n")[2][-500:].rstrip(".") or f"It exited with code {exit_code}"


def merge_container_views(views: Sequence[Pod]) -> Pod:
    """Given a Pod for each container, return the worst off (the first in a tie), ready only if all are."""
    worst = max(views, key=lambda view: (view.cannot_start, view.has_problem, not view.ready, view.restarts))
    return replace(worst, ready=all(view.ready for view in views))
