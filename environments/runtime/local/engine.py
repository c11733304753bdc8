"""How the node runs pods. The engine is `containers`, or `plain` where the machine allows no containers."""

import asyncio
import signal
from collections.abc import Callable, Sequence
from contextlib import AbstractAsyncContextManager
from pathlib import Path
from subprocess import STDOUT
from typing import Any, NamedTuple, Protocol, cast

import psutil

from environments.runtime.egress_filter.refusals import Refusal
from environments.runtime.local import process_trees
from environments.runtime.spec import PodSpec, ProgramSpec
from environments.runtime.workloads import EXEC_TIMEOUT_S, MAX_EXEC_BYTES, ExecResult, Isolation

MAX_PROCESSES = 1024
"""The limit on one container's processes and threads together."""

Streams = tuple[asyncio.StreamReader, asyncio.StreamWriter]


class CannotPull(Exception):
    """An image cannot be pulled. The message names the image and the cause."""


class CannotStart(OSError):
    """A container cannot be set up."""


class Bind(NamedTuple):
    """A file or folder of the machine that a container has at `folder`, and that `variable` names."""

    variable: str
    source: Path
    folder: str
    read_only: bool


def home_folder(binds: list[Bind]) -> str:
    """Return a container's home: the first folder that is bound, which is its workspace if it has one."""
    return next((bind.folder for bind in binds if bind.source.is_dir()), "/tmp")


class RunningContainer(Protocol):
    """One run of one of a pod's commands."""

    pid: int
    shared_memory: Path | None
    """Its /dev/shm, if it has one of its own."""

    async def wait(self) -> int:
        """Return the command's exit code once it has ended."""

    def processes(self) -> list[psutil.Process]:
        """Return all of its processes, each parent before its children."""

    async def stop(self) -> None:
        """Ask its processes to stop, and keep the container until they have."""

    def kill(self) -> None:
        """Kill all of its processes."""

    async def execute(self, command: Sequence[str], line: str) -> ExecResult | None:
        """Run a command in it, with a line of input. Returns None if that does not end in time."""


class Sandbox(Protocol):
    """What the containers of one pod share. Call `pull`, then `open`, and at the end `aclose`."""

    ip: str
    ports: dict[str, int]
    """The number at which each port is reached at `ip`."""
    inner_ports: dict[str, int]
    """The number on which the pod listens, for each port and each service."""
    guest_address: str
    shares_ip: bool
    shares_pids: bool
    warning: str
    failure_hint: str
    on_refusals: Callable[[list[Refusal]], None]
    """Is called with what the pod's egress filter has refused."""

    async def pull(self, report: Callable[[str], None]) -> None:
        """Get the pod's images, and call `report` with a line on the progress. Raises CannotPull."""

    async def open(self, binds: list[Bind], public_host: str, machine_ports: dict[str, int]) -> None:
        """Set up the pod's network, and let its user write to `binds`. Raises OSError."""

    def run(self, program: ProgramSpec, binds: list[Bind], output: int) -> AbstractAsyncContextManager[Any]:
        """Start a RunningContainer, whose home is the first bind. Nothing of it is left after the block."""

    async def connect(self, port: int) -> Streams:
        """Open a connection to one of the inner ports, or raise OSError."""

    async def set_egress(self, allowed: bool | tuple[str, ...]) -> None:
        """Replace what the pod may reach, before or after `open`. Raises OSError."""

    async def wait_for_network_loss(self) -> None:
        """Wait until the pod has lost its network for good, which may be never."""

    async def aclose(self) -> None:
        """Release the pod's network, mounts and images."""


class Engine(Protocol):
    isolation: Isolation

    def rejection_reason(self, spec: PodSpec) -> str:
        """Return why this engine does not run such a pod, or "" if it does."""

    def machine_ports(self, spec: PodSpec, *, is_deployed: bool) -> list[str]:
        """Return the names of the pod's ports that each need a number from KIMO_LOCAL_PORTS."""

    def chown_to_pod_user(self, path: Path) -> None:
        """Make user 1000 of the pods the owner of a file that the node has created."""

    def sandbox(self, spec: PodSpec, folder: Path, store: Path) -> Sandbox:
        """Return a new pod's sandbox. `folder` is the pod's own, and `store` holds persistent workspaces."""

    async def collect_images(self, unused_s: float) -> None:
        """Remove the images that no pod has used for that long."""


def build_env(
    spec: PodSpec, program: ProgramSpec, binds: list[Bind], host: str, ports: dict[str, int]
) -> dict[str, str]:
    """Return the variables that a command gets from its spec, in addition to those of its image."""
    home = home_folder(binds)
    paths = {bind.variable: bind.folder for bind in binds if bind.variable}
    paths |= {variable: f"{home}/{path}" for variable, path in spec.paths.items()}
    secrets = spec.secret_env if program == spec.main or program in spec.services else None
    env = {"HOST": host, "HOME": home, **program.env, **(secrets or {})}
    return env | spec.port_variables(program, ports) | paths


class _ExecProtocol(asyncio.SubprocessProtocol):
    """Collects a command's output. Unlike `asyncio.subprocess.Process`, it lets its owner close the pipes."""

    def __init__(self) -> None:
        self.output, self.done_reading, self.has_exited = b"", asyncio.Event(), asyncio.Event()

    def pipe_data_received(self, fd: int, data: bytes) -> None:
        self.output += data
        if len(self.output) >= MAX_EXEC_BYTES:
            self.done_reading.set()

    def pipe_connection_lost(self, fd: int, exc: Exception | None) -> None:
        if fd == 1:
            self.done_reading.set()

    def process_exited(self) -> None:
        self.has_exited.set()


async def run_exec(command: Sequence[str], line: str, pids: set[int], **options: Any) -> ExecResult | None:
    """Run a command with `line` as stdin, and return its result, or None for a timeout or too much output.

    Its process id is in `pids` meanwhile. If it has not exited by the end, it is killed with its descendants.
    """
    try:
        transport, protocol = await asyncio.get_running_loop().subprocess_exec(
            _ExecProtocol, *command, stderr=STDOUT, start_new_session=True, **options
        )
    except OSError as error:
        return ExecResult(False, str(error))
    pids.add(pid := transport.get_pid())
    try:
        stdin = cast(asyncio.WriteTransport, transport.get_pipe_transport(0))
        stdin.write(f"{line}\n".encode())
        stdin.close()
        await asyncio.wait_for(protocol.done_reading.wait(), EXEC_TIMEOUT_S)
        if len(protocol.output) >= MAX_EXEC_BYTES:
            return None
        await asyncio.wait_for(protocol.has_exited.wait(), EXEC_TIMEOUT_S)
        return ExecResult(transport.get_returncode() == 0, protocol.output.decode(errors="replace"))
    except TimeoutError:
        return None
    finally:
        pids.discard(pid)
        if transport.get_returncode() is None:
            process_trees.send_signal(signal.SIGKILL, reversed(process_trees.tree_of(pid)))
        transport.close()
