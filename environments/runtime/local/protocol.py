"""The messages on the node's socket: a request is one line of JSON, and so is each response.

Tags and serialized field names must stay, since the node may be of the previous release.
"""

from msgspec import Struct, field

from environments.runtime.egress import Egress
from environments.runtime.spec import DebugContainer, PodRef, PodSpec
from environments.runtime.workloads import Isolation

MAX_LINE_BYTES = 8 * 2**20
KEEPALIVE_S = 2


class Create(Struct, tag=True):
    spec: PodSpec


class Deploy(Struct, tag=True):
    spec: PodSpec


class NotCreated(Struct, tag="NotTaken"):
    """The response to Create or Deploy if the node does not create the pod."""

    cause: str
    is_transient: bool = field(default=False, name="may_pass")


class Undeploy(Struct, tag="Withdraw"):
    ref: PodRef


class ListDeployments(Struct, tag="Deployments"):
    """Asks for the PodRef of each deployment."""


class ListPods(Struct, tag="List"):
    owner_id: str | None


class WatchPods(Struct, tag="Watch"):
    """Asks for a stream of PodEvents, which lasts as long as the connection."""


class PodRequest(Struct, tag=True):
    uid: str


class Ungate(PodRequest, tag="LetThrough"):
    """Removes the pod's scheduling gate."""


class SetProject(PodRequest, tag="Assign"):
    project: str


class SetEgress(PodRequest):
    """The response is why the pod's egress is unchanged, or null."""

    egress: Egress


class TakeRefusals(Struct, tag=True):
    """Asks for a stream of lists of what pods were refused. Each goes to one client, and may be empty."""


class Delete(PodRequest):
    force: bool


class Logs(PodRequest):
    lines: int
    service: str


class FollowLogs(PodRequest):
    """The response is not JSON: see `LogBuffer.follow`."""

    service: str
    lines: int | None
    after: int


class Execute(PodRequest):
    command: list[str]
    line: str


class AddDebugContainer(PodRequest):
    container: DebugContainer


class Freeze(PodRequest):
    frozen: bool


class CpuSeconds(PodRequest):
    """Asks for the CPU time that the pod has used."""


class PauseServices(PodRequest, tag="HoldServices"):
    """Stops the pod's services for as long as the connection lasts."""


class Describe(Struct, tag=True):
    """Asks for the node's NodeInfo."""


class DescribeIsolation(Struct, tag=True):
    """Asks for the node's Isolation."""


class Diagnose(Struct, tag="Examine"):
    """Asks for a NodeDiagnosis."""


class NodeDiagnosis(Struct):
    isolation: Isolation
    write_error: str = field(name="cannot_write")


class Cordon(Struct, tag=True):
    cordoned: bool = field(name="closed")
    persist: bool = field(name="lasting")


class CreateVolume(Struct, tag=True):
    id: str
    size_gib: int


class DeleteVolume(Struct, tag=True):
    id: str


class ListVolumes(Struct, tag=True):
    """Asks for the id of each volume."""


class MeasureFolders(Struct, tag=True):
    """Asks for the bytes that each of these folders of the workspace store takes, in their order."""

    paths: list[str]


_ForProcesses = Execute | AddDebugContainer | Freeze | CpuSeconds | PauseServices
_ForOnePod = Ungate | SetProject | SetEgress | Delete | Logs | FollowLogs | _ForProcesses
_ForDisks = CreateVolume | DeleteVolume | ListVolumes | MeasureFolders
_ForMachine = Describe | Diagnose | DescribeIsolation | Cordon | TakeRefusals | _ForDisks
NodeRequest = Create | Deploy | Undeploy | ListDeployments | ListPods | WatchPods | _ForOnePod | _ForMachine
