"""What is said on the node's socket: one line of JSON to ask, and one (for a watch, many) to answer."""

from msgspec import Struct

from environments.runtime.spec import PodRef, PodSpec
from environments.runtime.workloads import Isolation

MAX_LINE_BYTES = 8 * 2**20
KEEPALIVE_S = 2


class Create(Struct, tag=True):
    spec: PodSpec


class NotTaken(Struct, tag=True):
    """The answer to Create or Deploy when the node does not make the pod."""

    cause: str
    may_pass: bool = False
    """Whether asking again later can succeed."""


class LetThrough(Struct, tag=True):
    uid: str


class Deploy(Struct, tag=True):
    spec: PodSpec


class Withdraw(Struct, tag=True):
    ref: PodRef


class Deployments(Struct, tag=True):
    pass


class Assign(Struct, tag=True):
    uid: str
    project: str


class List(Struct, tag=True):
    owner_id: str | None


class Delete(Struct, tag=True):
    uid: str
    force: bool


class Logs(Struct, tag=True):
    uid: str
    lines: int
    service: str


class FollowLogs(Struct, tag=True):
    """The answer is not JSON: see `Output.follow`."""

    uid: str
    service: str
    lines: int | None
    after: int


class Watch(Struct, tag=True):
    pass


class Execute(Struct, tag=True):
    uid: str
    command: list[str]
    line: str


class Freeze(Struct, tag=True):
    uid: str
    frozen: bool


class CpuSeconds(Struct, tag=True):
    uid: str


class HoldServices(Struct, tag=True):
    """It lasts as long as the connection."""

    uid: str


class Describe(Struct, tag=True):
    pass


class DescribeIsolation(Struct, tag=True):
    pass


class Examine(Struct, tag=True):
    pass


class Rights(Struct):
    """The answer to it."""

    isolation: Isolation
    cannot_write: str


class Cordon(Struct, tag=True):
    closed: bool
    lasting: bool


class CreateVolume(Struct, tag=True):
    id: str
    size_gib: int


class DeleteVolume(Struct, tag=True):
    id: str


class ListVolumes(Struct, tag=True):
    pass


AboutPods = Create | Deploy | Withdraw | Deployments | Assign | List | Delete | Logs | Execute | Freeze
AboutTheMachine = Describe | Examine | DescribeIsolation | Cordon | CreateVolume | DeleteVolume | ListVolumes
Request = AboutPods | AboutTheMachine | LetThrough | Watch | HoldServices | CpuSeconds | FollowLogs
