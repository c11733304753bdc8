"""What Kimo asks a runtime for. Nothing here knows which kind of workload is asking."""

from msgspec import Struct

MAIN = "main"
FILES_VARIABLE = "FILES"
FILES_FOLDER = "/kimo/files"


class Owner(Struct, frozen=True):
    kind: str
    id: str
    project: str


class PodRef(Struct, frozen=True):
    owner: Owner
    role: str = MAIN
    """MAIN, or the job that a helper pod does for the owner."""
    generation: int = 0

    @property
    def name(self) -> str:
        """The same in every generation, so that the runtime itself refuses a second pod."""
        return f"kimo-{self.owner.id}" + ("" if self.role == MAIN else f"-{self.role}")


class Port(Struct, frozen=True):
    name: str
    number: int
    public: bool = False
    """Open to anyone, where other ports admit only Kimo."""


class Probe(Struct, frozen=True):
    port: str
    path: str | None = None
    """None asks only for a TCP connection."""
    period_s: int = 1
    failure_threshold: int = 3


class Mount(Struct, frozen=True):
    """A folder of the shared volume. The pod finds it through a variable."""

    variable: str
    path: str
    read_only: bool = False

    @property
    def folder(self) -> str:
        return f"/{self.variable.lower()}"


class Limits(Struct, frozen=True):
    cpu: float
    memory_mib: int
    disk_mib: int


class RegistryLogin(Struct, frozen=True):
    username: str
    password: str


class PodSpec(Struct, frozen=True, kw_only=True):
    ref: PodRef
    image: str
    command: tuple[str, ...]
    """Empty means the image's own."""
    limits: Limits
    env: dict[str, str] = {}
    secret_env: dict[str, str] | None = None
    """Empty wipes what an earlier pod was given. None says that there never was anything."""
    ports: tuple[Port, ...] = ()
    probe: Probe | None = None
    mounts: tuple[Mount, ...] = ()
    """The first is $HOME, and the command starts there."""
    files: dict[str, bytes] = {}
    """Read-only, in $FILES."""
    egress: bool | tuple[str, ...] = False
    registry_login: RegistryLogin | None = None
    restart: bool = True
    grace_s: int = 5


def port_variables(numbers: dict[str, int]) -> dict[str, str]:
    named = {f"PORT_{name.upper().replace('-', '_')}": str(number) for name, number in numbers.items()}
    return {"PORT": next(iter(named.values())), **named} if named else {}
