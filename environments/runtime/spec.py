"""The spec of a pod, for any kind of workload. Serialized names are part of the local node's protocol."""

from contextlib import suppress
from ipaddress import ip_address
from pathlib import PurePosixPath

from msgspec import Struct, field

MAIN = "main"
BUILDER = "build"
# The roles of the helper pods that serve a workspace with no app running, and that update its files.
FILE_SERVER, UPDATER = "files", "update"
FILES_VARIABLE = "FILES"
FILES_FOLDER = "/kimo/files"
WORKSPACE_VARIABLE = "WORKSPACE"
WORKSPACE_FOLDER = "/workspace"
ALIAS_VARIABLE = "WORKSPACE_ALIAS"
# The mount point of the volume that a pod finds at $VOLUME.
VOLUME_FOLDER = "/volume"
MAX_GRACE_S = 600
MAX_IMAGE_VOLUMES = 32
USER_ID = 1000
USER_NAME = "user"
# Tells a program of Kimo's that starts as root whose pod it is: "uid:gid", and then any further groups.
DEFAULT_USER_VARIABLE = "KIMO_DEFAULT_USER"
DEFAULT_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
# The local runtime's own image. No registry can have an image of this name.
BUILTIN_IMAGE = "(built-in)"
# A local pod's host name for the machine's loopback, where it may reach only a few ports.
MACHINE_HOST = "host.kimo.internal"
# The folder that debug containers write to, and that the main container can only read.
DEBUG_VARIABLE = "DEBUG_FOLDER"
DEBUG_FOLDER = "/kimo/debug"
GUEST_PORT = 49983
GUEST_PROGRAM = "kimo-guest"
# What root has in a pod with users of its own: Docker's default capabilities, without NET_RAW.
ROOT_CAPABILITIES = (
    *("AUDIT_WRITE", "CHOWN", "DAC_OVERRIDE", "FOWNER", "FSETID", "KILL", "MKNOD", "NET_BIND_SERVICE"),
    *("SETFCAP", "SETGID", "SETPCAP", "SETUID", "SYS_CHROOT"),
)
BUILDER_CAPABILITIES = (*ROOT_CAPABILITIES, "SYS_ADMIN")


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
        """Return the name that all generations share, so that the runtime itself refuses a second pod."""
        return f"kimo-{self.owner.id}" + ("" if self.role == MAIN else f"-{self.role}")


class PodPort(Struct, frozen=True):
    name: str
    number: int
    public: bool = False
    """Whether it is open to anyone. Other ports admit only Kimo."""
    node_port: int | None = field(default=None, name="outside")
    """The number on the node that clients already know, which the runtime keeps if it can."""
    hidden: bool = False
    """Whether it is Kimo's own, so that no environment variable names it."""


class Probe(Struct, frozen=True):
    port: str | int
    """A port's name, or a number that no runtime changes."""
    path: str | None = None
    """The path to GET. With None, the probe only opens a TCP connection."""
    period_s: int = 1
    failure_threshold: int = 3

    def port_number(self, numbers: dict[str, int]) -> int:
        return self.port if isinstance(self.port, int) else numbers[self.port]


class Mount(Struct, frozen=True):
    """A folder of the shared volume. The environment variable `variable` tells the pod where it is."""

    variable: str
    path: str
    read_only: bool = False
    volume: str = ""
    """The id of a volume to mount in place of the shared one. `size_mib` is then its size."""
    size_mib: int = 0
    aliases: tuple[str, ...] = ()
    """More mount points, which a user has chosen. Kimo's own containers must never use them."""

    @property
    def folder(self) -> str:
        """Return the mount point inside the pod: /kimo/guest for the variable KIMO_GUEST."""
        return "/" + self.variable.lower().replace("_", "/")


class Limits(Struct, frozen=True):
    cpu: float
    memory_mib: int
    disk_mib: int


class RegistryLogin(Struct, frozen=True):
    username: str
    password: str
    repository: str = ""
    """If given, the login is valid only for this repository of its registry."""


class ImageSource(Struct, frozen=True):
    """Where the local runtime gets an image. On Kubernetes that is up to the nodes."""

    plain_http: bool = False
    login: RegistryLogin | None = None
    layout: str = ""
    """The folder of an image that Kimo has built with no registry."""


class InitContainer(Struct, frozen=True):
    """A command that runs to completion in the scratch workspace, before the pod's programs start."""

    image: str
    command: tuple[str, ...]
    files: dict[str, bytes]
    """Files to mount read-only at $FILES."""
    port: str = ""
    """The name of the pod's port whose number it gets in $PORT."""
    awaited_snapshot: str = field(default="", name="awaits")
    """The id of the snapshot that it waits to be sent. The pod's status has this while it runs."""


class DebugContainer(Struct, frozen=True):
    """A command that is added to a running pod and runs once, as Kubernetes's ephemeral containers do.

    It runs as the pod's user. Of the pod's folders it gets only $DEBUG_FOLDER, and none of its variables.
    """

    name: str
    image: str
    command: tuple[str, ...]


class ProgramSpec(Struct, frozen=True, kw_only=True):
    """One container: the main command, or a private service with the same limits, secrets and workspace."""

    name: str
    image: str
    command: tuple[str, ...]
    env: dict[str, str] = {}
    port: int | None = None
    """The service's port, which the whole pod knows by the service's name."""
    probe: Probe | None = None
    user: int | None = None


class KnownVolumes(Struct, frozen=True):
    """The VOLUME folders that an image is known to have."""

    paths: tuple[str, ...] = ()
    is_complete: bool = True
    """Whether they come from the image's config. If not, the pod checks for others before it starts."""


class SecretFile(Struct, frozen=True):
    """A read-only file outside the workspace, which only the main command gets."""

    variable: str
    path: str
    content: str


class PodSpec(Struct, frozen=True, kw_only=True):
    ref: PodRef
    image: str
    command: tuple[str, ...]
    """Empty means the image's own command."""
    limits: Limits
    env: dict[str, str] = {}
    secret_env: dict[str, str] | None = None
    """Empty wipes the secrets of an earlier pod. None says that there never were any."""
    ports: tuple[PodPort, ...] = ()
    probe: Probe | None = None
    mounts: tuple[Mount, ...] = ()
    """Without `scratch`, the first is $HOME, and the command starts there."""
    scratch: dict[str, str] | None = None
    """The files to seed a new workspace with, by path. None if any workspace is one of `mounts`."""
    store_path: str = field(default="", name="stored_at")
    """The folder of the shared volume that holds that workspace. Without one, it ends with the pod."""
    store_volume: str = ""
    """The id of a volume that has `store_path`, in place of the shared one. Only Kubernetes uses this."""
    removed_path: str = ""
    """The folder of the shared volume that the pod is there to remove."""
    scratch_alias: str = ""
    """A second mount point for that workspace."""
    init_container: InitContainer | None = field(default=None, name="prelude")
    has_template_files: bool = False
    """Whether the template has files, be they in `scratch` or restored by the init container."""
    paths: dict[str, str] = {}
    """Environment variables whose values are paths in the workspace. The runtime makes them absolute."""
    files: dict[str, bytes] = {}
    """Files to mount read-only at $FILES."""
    secret_file: SecretFile | None = None
    services: tuple[ProgramSpec, ...] = ()
    image_volumes: str = ""
    """A folder of the shared volume, in which the images' VOLUME folders are kept."""
    volume_folders: dict[str, KnownVolumes] = {}
    """The VOLUME folders of each program, by its name. The local runtime reads them from the image."""
    user: int | None = None
    """None means the image's own, or USER_ID in a Kubernetes pod that has no users of its own."""
    own_users: bool | None = None
    """Whether the pod's users are not the node's, so that it may be root and change users.

    On Kubernetes it then gets a user namespace, unless a RuntimeClass is its sandbox, and None means
    "if the cluster can". A local pod always has its own.
    """
    needs_chown: bool = False
    """Whether its workspace may belong to another user. The local runtime checks that at every start."""
    capabilities: tuple[str, ...] = ()
    egress: bool | tuple[str, ...] = False
    egress_limit: bool | tuple[str, ...] = False
    """The most that `Workloads.set_egress` may open later. The pod's network is prepared for that."""
    private_names: tuple[str, ...] = ()
    """The names and wildcards that the local runtime lets `egress` reach at a private address."""
    extra_egress: tuple[str, ...] = field(default=(), name="further_egress")
    extra_hosts: tuple[tuple[str, int], ...] = field(default=(), name="further_hosts")
    """Hosts and ports that the local runtime lets the pod reach, whatever their addresses are."""
    sibling_ports: tuple[int, ...] = ()
    """The ports that the pod may connect to on its owner's other pods. Only Kubernetes opens them."""
    registry_login: RegistryLogin | None = None
    always_pulled: tuple[str, ...] = ()
    """The images that may be another tenant's. A Kubernetes node asks their registry, even if it has them."""
    image_sources: dict[str, ImageSource] = {}
    """The source of each image, by its name. The local runtime pulls no other image."""
    is_built: bool = False
    """Whether Kimo built the image."""
    image_passwd: str = ""
    """The main image's /etc/passwd, if it is known. On Kubernetes, the user's account is added to this."""
    image_account: tuple[int, int] | None = None
    """The user and group ids of the main image's USER, if they are known."""
    is_helper: bool = False
    """Whether the pod runs only Kimo's own code, on stored files."""
    restart: bool = True
    allows_exec: bool = False
    """Whether the pod is made for running commands. The local runtime also sets up pip, PATH and ptrace."""
    switches_users: bool = False
    """Whether an exec and a restore should start as root, so that they can act for any user.

    Where the runtime can do that, they get DEFAULT_USER_VARIABLE. The main command keeps its user.
    """
    is_idle: bool = False
    """Whether the main command is Kimo's own, and only keeps the pod alive."""
    allows_debugging: bool = False
    """Whether Kimo may exec and add debug containers. The pod gains only an empty, read-only DEBUG_FOLDER."""
    gated: bool = False
    """Whether the pod gets no node, and mounts nothing, until `Workloads.ungate` is called."""
    grace_s: int = 5
    """How long its processes have between SIGTERM and SIGKILL."""

    @property
    def main(self) -> ProgramSpec:
        """Return the main command in the same form as the services, with an empty name."""
        return ProgramSpec(
            name="", image=self.image, command=self.command, env=self.env, probe=self.probe, user=self.user
        )

    @property
    def is_builder(self) -> bool:
        """Return whether the pod builds an image, for which it is root in a user namespace of its own."""
        return self.ref.role == BUILDER

    @property
    def fills_workspace(self) -> bool:
        """Return whether files are put into a new workspace before the pod's programs start."""
        return bool(self.scratch or self.init_container)

    @property
    def workspace_mount_points(self) -> list[str]:
        """Return the workspace's folders that have a mount at or below them, each after its parents."""
        aliases = (PurePosixPath(alias) for mount in self.mounts for alias in mount.aliases)
        inner = [
            each.relative_to(WORKSPACE_FOLDER) for each in aliases if each.is_relative_to(WORKSPACE_FOLDER)
        ]
        return sorted({str(folder) for each in inner for folder in (each, *each.parents[:-1])})

    @property
    def port_numbers(self) -> dict[str, int]:
        """Return the number of each of the pod's ports and of each service's port, by name."""
        inner = {service.name: service.port for service in self.services if service.port}
        return {port.name: port.number for port in self.ports} | inner

    def starts_at_home(self, program: ProgramSpec) -> bool:
        """Return whether the program's working directory is $HOME, and not the WORKDIR of its image."""
        has_files = self.scratch != {} or self.has_template_files
        return bool(program.command) or (has_files and not program.name and not self.is_built)

    def port_variables(self, program: ProgramSpec, numbers: dict[str, int]) -> dict[str, str]:
        """Return PORT_<NAME> for each port that is not hidden, and PORT for the program's own port."""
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
    """Return the registry host in an image's name, or docker.io if it has none."""
    first, slash, _ = image.partition("/")
    return first if slash and ("." in first or ":" in first or first == "localhost") else "docker.io"
