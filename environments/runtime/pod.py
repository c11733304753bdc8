"""What a runtime says of a pod. The words are Kubernetes's on both runtimes."""

from collections.abc import Sequence
from datetime import datetime
from enum import StrEnum

from msgspec import Struct
from msgspec.structs import replace

from environments.runtime.spec import PodRef

IMAGE_ERRORS = {"ErrImagePull", "ImagePullBackOff", "InvalidImageName", "ErrImageNeverPull"}
# A crowd of starts, or a registry's bad moment. The kubelet tries again.
PASSING_PULL_ERRORS = (
    *("qps exceeded", "toomanyrequests", "too many requests"),
    *("internal server error", "bad gateway", "service unavailable", "gateway time"),
    *("i/o timeout", "handshake timeout", "deadline exceeded", "context canceled"),
    *("connection reset", "unexpected eof"),
)
NEVER_RAN = {"StartError", "ContainerCannotRun"}
CRASHES = {"Error", "OOMKilled", "Completed", "RunContainerError", *NEVER_RAN}
GATED = "SchedulingGated"
ROUTINE = {"", "ContainerCreating", "PodInitializing"}


class Phase(StrEnum):
    PENDING = "Pending"
    RUNNING = "Running"
    SUCCEEDED = "Succeeded"
    FAILED = "Failed"


class Pod(Struct, frozen=True, kw_only=True):
    ref: PodRef
    uid: str
    name: str = ""
    """That of its ref, with a suffix if the runtime made it for a deployment."""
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
    """Whether its processes can see those of the machine."""
    frozen: bool = False
    loses_workspace: bool = False
    """Whether its workspace is on its node's disk, and is removed with it."""
    grace_s: int = 0
    awaits: str = ""
    """What its prelude is waiting for now."""
    prelude_error: str = ""
    progress: str = ""
    """How far the pull of an image has come."""
    warning: str = ""
    """What it lacks, although it runs."""
    failure_hint: str = ""
    """What may be the cause if one of its commands fails."""
    over_limit: bool = False
    """Whether the local runtime evicted it for passing a limit, which `message` names."""
    ready: bool = False
    services: tuple[str, ...] = ()
    service: str = ""
    """The service that the fields below are about. Empty for the main command."""
    restarts: int = 0
    reason: str = ""
    message: str = ""
    exit_code: int | None = None
    """Of the last run that ended, as are the next two."""
    start_error: str = ""
    out_of_memory: bool = False
    terminating_since: datetime | None = None

    @property
    def ended(self) -> bool:
        return self.phase in (Phase.SUCCEEDED, Phase.FAILED)

    @property
    def gone(self) -> bool:
        return self.ended or self.terminating_since is not None

    @property
    def serving(self) -> bool:
        return self.ready and bool(self.ip) and not self.gone

    @property
    def is_running(self) -> bool:
        """Whether its command runs at an address, whatever its readiness check says."""
        return self.phase == Phase.RUNNING and bool(self.ip) and not (self.gone or self.crash_looping)

    @property
    def has_run_command(self) -> bool:
        """Whether its workspace is known to have been prepared, and a command to have started in it."""
        has_exited = self.reason in CRASHES and not (self.start_error or self.terminating_since)
        return not self.prelude_error and (self.phase == Phase.RUNNING or has_exited)

    @property
    def in_trouble(self) -> bool:
        return not self.ready and (self.reason not in ROUTINE or self.restarts > 0)

    @property
    def gated(self) -> bool:
        return self.reason == GATED

    @property
    def evicted(self) -> bool:
        return self.reason == "Evicted"

    @property
    def out_of_disk(self) -> bool:
        """Past its own limit, where another eviction is for what its node lacks."""
        return self.evicted and "local" in self.message and "storage" in self.message

    @property
    def dropped(self) -> bool:
        """Its node refused it, shut down or ran short. Another pod may do better."""
        is_own_doing = (
            self.reason in {"", "CreateContainerError", *CRASHES} or self.out_of_disk or self.over_limit
        )
        return self.phase == Phase.FAILED and not is_own_doing

    @property
    def lacks_image(self) -> bool:
        """And waiting will not bring it."""
        may_pass = any(words in self.message.lower() for words in PASSING_PULL_ERRORS)
        return self.reason in IMAGE_ERRORS and not may_pass

    @property
    def can_be_filled(self) -> bool:
        """Its prelude awaits something, at an address where that can be sent."""
        return bool(self.awaits and self.ip) and not self.gone

    @property
    def hopeless(self) -> bool:
        """Other errors in making a container, such as a time-out, may pass."""
        if self.reason == "CreateContainerError" and self.ended and self.start_error:
            return True
        problem = self.message if self.reason == "CreateContainerError" else self.start_error
        return self.lacks_image or "no command specified" in problem or bool(self.prelude_error)

    @property
    def crash_looping(self) -> bool:
        # Between two back-offs a kubelet names the exit, not the loop.
        return self.reason == "CrashLoopBackOff" or (self.reason in CRASHES and self.restarts > 0)

    def holds(self, ip: str, ports: dict[str, int]) -> bool:
        """Whether traffic sent to this address could end up here."""
        return self.ip == ip and not (self.shares_ip and set(ports.values()).isdisjoint(self.ports.values()))

    def explain(self) -> str:
        """One sentence on how the pod is doing, for a person."""
        return self._explain() + (
            f", in the service {self.service}" if self.service and not self.ready else ""
        )

    def _explain(self) -> str:
        cause = ": ".join(filter(None, [self.reason, self.message]))
        if self.terminating_since:
            return "The pod is terminating"
        if self.ready:
            return ". ".join(filter(None, ["The pod is ready", self.warning]))
        if self.reason in IMAGE_ERRORS:
            return f"The image cannot be pulled ({cause})"
        if self.gated:
            return "The pod waits to be given a node"
        if self.reason == "Unschedulable":
            return f"No node can take the pod ({cause})"
        if self.over_limit:
            return self.message
        if self.evicted:
            return f"The pod was evicted ({self.message})"
        if self.prelude_error:
            return f"Its workspace cannot be prepared: {self.prelude_error}"
        if self.start_error:
            return f"The command cannot be started ({self.start_error})"
        if self.out_of_memory:
            return "The command ran out of memory (OOMKilled)"
        if self.exit_code is not None and self.reason in {"", "CrashLoopBackOff", *CRASHES}:
            loop = " and keeps doing so (CrashLoopBackOff)" if self.crash_looping else ""
            hint = f". {self.failure_hint}" if self.exit_code and self.failure_hint else ""
            return f"The command exited with code {self.exit_code}{loop}{hint}"
        if self.in_trouble or self.ended:
            return f"The pod {'has ended' if self.ended else 'is not running'} ({cause or self.phase})"
        if self.phase == Phase.RUNNING:
            return "The command runs, but does not pass its readiness check"
        if self.awaits:
            return f"Its files are being restored from {self.awaits}"
        return self.progress or "The pod is being set up"


class Running(Struct, frozen=True):
    """A main command that a node sees running now."""

    process: str
    """It differs after any restart."""
    owner_id: str
    generation: int


def prelude_error(output: str, exit_code: int) -> str:
    """The last line that it wrote."""
    return output.strip().rpartition("\n")[2][-500:].rstrip(".") or f"It exited with code {exit_code}"


def combine(views: Sequence[Pod]) -> Pod:
    """From a view of a pod for each of its containers, the main one first, to the one that says most."""
    worst = max(views, key=lambda view: (view.hopeless, view.in_trouble, not view.ready, view.restarts))
    return replace(worst, ready=all(view.ready for view in views))
