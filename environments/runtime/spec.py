"""What Kimo asks a runtime for. Nothing here knows which kind of workload is asking."""

from contextlib import suppress
from ipaddress import ip_address

from msgspec import Struct

MAIN = "main"
BUILDER = "build"
# The roles of the helper pods that serve a workspace with no app running, and that update its files.
FILE_SERVER, UPDATER = "files", "update"
FILES_VARIABLE = "FILES"
FILES_FOLDER = "/kimo/files"
WORKSPACE_VARIABLE = "WORKSPACE"
WORKSPACE_FOLDER = "/workspace"
ALIAS_VARIABLE = "WORKSPACE_ALIAS"
MAX_GRACE_S = 600
USER_ID = 1000
USER_NAME = "user"
USUAL_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
# The local runtime's own image. No registry can have an image of this name.
BUILTIN_IMAGE = "(built-in)"
# What a local pod calls the machine's loopback, at the few ports that it may reach there.
MACHINE_HOST = "host.kimo.internal"
GUEST_PORT = 49983
GUEST_PROGRAM = "kimo-guest"
BUILDER_CAPABILITIES = (
    *("AUDIT_WRITE", "CHOWN", "DAC_OVERRIDE", "FOWNER", "FSETID", "KILL", "MKNOD", "NET_BIND_SERVICE"),
    *("SETFCAP", "SETGID", "SETPCAP", "SETUID", "SYS_ADMIN", "SYS_CHROOT"),
)


class Owner(Struct, frozen=True):
    kind: str
    id: str
    project: str
    """Empty for a spare."""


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
    outside: int | None = None
    """The number at which the world has been told to find it, which is kept if it can be."""
    hidden: bool = False
    """Kimo's own, which no variable names."""


class Probe(Struct, frozen=True):
    port: str | int
    """A port's name, or a number that no runtime changes."""
    path: str | None = None
    """None asks only for a TCP connection."""
    period_s: int = 1
    failure_threshold: int = 3

    def number(self, numbers: dict[str, int]) -> int:
        return self.port if isinstance(self.port, int) else numbers[self.port]


class Mount(Struct, frozen=True):
    """A folder of the shared volume. The pod finds it through a variable."""

    variable: str
    path: str
    read_only: bool = False
    volume: str = ""
    """The id of a volume, to mount that in place of the shared one."""
    size_mib: int = 0
    """Of that volume."""

    @property
    def folder(self) -> str:
        return "/" + self.variable.lower().replace("_", "/")


class Limits(Struct, frozen=True):
    cpu: float
    memory_mib: int
    disk_mib: int


class RegistryLogin(Struct, frozen=True):
    username: str
    password: str
    repository: str = ""
    """If given, the login is good for no other on its registry."""


class ImageSource(Struct, frozen=True):
    """Where the local runtime gets an image. On Kubernetes that is up to the nodes."""

    plain_http: bool = False
    login: RegistryLogin | None = None
    layout: str = ""
    """The folder of an image that Kimo has built with no registry."""


class Prelude(Struct, frozen=True):
    """Runs to its end in the scratch workspace, before the pod's programs start."""

    image: str
    command: tuple[str, ...]
    files: dict[str, bytes]
    """Read-only, in $FILES."""
    port: str = ""
    """The name of the pod's port that it has in $PORT."""
    awaits: str = ""
    """What it waits to be sent. The pod's status repeats this for as long as it runs."""


class Service(Struct, frozen=True, kw_only=True):
    """Runs beside the main command, with its limits, secrets and workspace. Nothing outside reaches it."""

    name: str
    image: str
    command: tuple[str, ...]
    env: dict[str, str] = {}
    port: int | None = None
    """Known to the whole pod by the service's name."""
    probe: Probe | None = None
    user: int | None = None


class SecretFile(Struct, frozen=True):
    """Read-only, for the main command, and outside the workspace."""

    variable: str
    path: str
    content: str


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
    """Without `scratch`, the first is $HOME, and the command starts there."""
    scratch: dict[str, str] | None = None
    """The files that its workspace begins as, if that is not one of `mounts`."""
    stored_at: str = ""
    """The folder of the shared volume that holds that workspace. Without one, it ends with the pod."""
    scratch_alias: str = ""
    """Another place at which that workspace is found."""
    prelude: Prelude | None = None
    has_template_files: bool = False
    """Even if they come by the prelude, and not in `scratch`."""
    paths: dict[str, str] = {}
    """Variables that hold the whole path of a file, given here from the workspace."""
    files: dict[str, bytes] = {}
    """Read-only, in $FILES."""
    secret_file: SecretFile | None = None
    services: tuple[Service, ...] = ()
    image_volumes: str = ""
    """A folder of the shared volume, in which the local runtime keeps the images' VOLUME folders."""
    user: int | None = None
    """None means the image's own on the local runtime, and USER_ID on Kubernetes."""
    capabilities: tuple[str, ...] = ()
    egress: bool | tuple[str, ...] = False
    further_egress: tuple[str, ...] = ()
    further_hosts: tuple[tuple[str, int], ...] = ()
    """Servers that the local runtime lets it reach at any address, each with its port."""
    registry_login: RegistryLogin | None = None
    image_sources: dict[str, ImageSource] = {}
    """By name. The local runtime pulls no image that is not here."""
    is_built: bool = False
    """Whether Kimo built its image."""
    image_passwd: str = ""
    """The main image's /etc/passwd, if it is known. On Kubernetes, its user's account is added to this."""
    is_helper: bool = False
    """Whether it runs only Kimo's own code, on stored files."""
    restart: bool = True
    allows_exec: bool = False
    gated: bool = False
    """It gets no node, and mounts nothing, until it is let through."""
    grace_s: int = 5
    """How long its processes have between SIGTERM and SIGKILL."""

    @property
    def main(self) -> Service:
        """The main command, in the shape of those beside it. It has no name."""
        return Service(
            name="", image=self.image, command=self.command, env=self.env, probe=self.probe, user=self.user
        )

    @property
    def is_builder(self) -> bool:
        """It is then root in a user namespace of its own, with what buildah needs there."""
        return self.ref.role == BUILDER

    @property
    def port_numbers(self) -> dict[str, int]:
        inner = {service.name: service.port for service in self.services if service.port}
        return {port.name: port.number for port in self.ports} | inner

    def starts_at_home(self, program: Service) -> bool:
        """An image that brings both its command and its files also knows where it must start."""
        has_files = self.scratch != {} or self.has_template_files
        return bool(program.command) or (has_files and not program.name and not self.is_built)

    def port_variables(self, program: Service, numbers: dict[str, int]) -> dict[str, str]:
        hidden = {port.name for port in self.ports if port.hidden}
        numbers = {name: number for name, number in numbers.items() if name not in hidden}
        named = {f"PORT_{name.upper().replace('-', '_')}": str(number) for name, number in numbers.items()}
        own = program.name or next((port.name for port in self.ports), "")
        return {"PORT": str(numbers[own]), **named} if own in numbers else named


def is_loopback(host: str) -> bool:
    """Return whether a host's name or address means the machine that it is used on."""
    with suppress(ValueError):
        return ip_address(host).is_loopback
    return host == "localhost"


def registry_of(image: str) -> str:
    first, slash, _ = image.partition("/")
    return first if slash and ("." in first or ":" in first or first == "localhost") else "docker.io"
