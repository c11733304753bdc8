"""How the node runs pods. The engine is `containers`, or `plain` where the machine allows no containers."""

import asyncio
import signal
from collections.abc import Callable, Sequence
from contextlib import AbstractAsyncContextManager, suppress
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import psutil

from environments.runtime.local import trees
from environments.runtime.spec import PodSpec, Service
from environments.runtime.workloads import EXEC_S, MAX_EXEC_BYTES, Isolation, Outcome

MAX_PROCESSES = 1024
"""Of one container, with their threads."""

Streams = tuple[asyncio.StreamReader, asyncio.StreamWriter]


class CannotPull(Exception):
    """An image cannot be had. The message names it and the cause."""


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


class Container(Protocol):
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

    async def execute(self, command: Sequence[str], line: str) -> Outcome | None:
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

    async def pull(self, report: Callable[[str], None]) -> None:
        """Get the pod's images, and call `report` with a line on the progress. Raises CannotPull."""

    async def open(self, binds: list[Bind], public_host: str, machine_ports: dict[str, int]) -> None:
        """Set up the pod's network, and let its user write to `binds`. Raises OSError."""

    def run(self, program: Service, binds: list[Bind], output: int) -> AbstractAsyncContextManager[Any]:
        """Start a Container, whose home is the first bind. Nothing of it is left after the block."""

    async def connect(self, port: int) -> Streams:
        """Open a connection to one of the inner ports, or raise OSError."""

    async def lost(self) -> None:
        """Return if the pod loses its network for good."""

    async def aclose(self) -> None:
        """Release all that the pod had."""


class Engine(Protocol):
    isolation: Isolation

    def rejection(self, spec: PodSpec) -> str:
        """Return why this engine does not run such a pod, or nothing if it does."""

    def machine_ports(self, spec: PodSpec, *, is_deployed: bool) -> list[str]:
        """Return the names of the pod's ports that each need a number from KIMO_LOCAL_PORTS."""

    def hand_over(self, path: Path) -> None:
        """Make user 1000 of the pods the owner of a file that the node has created."""

    def sandbox(self, spec: PodSpec, folder: Path, store: Path) -> Sandbox:
        """Return a new pod's sandbox. `folder` is the pod's own, and `store` holds the lasting workspaces."""

    async def collect_images(self, unused_s: float) -> None:
        """Remove the images that no pod has used for that long."""


def variables(
    spec: PodSpec, program: Service, binds: list[Bind], host: str, ports: dict[str, int]
) -> dict[str, str]:
    """Return the variables that a command gets from its spec, in addition to those of its image."""
    home = home_folder(binds)
    places = {bind.variable: bind.folder for bind in binds}
    places |= {variable: f"{home}/{path}" for variable, path in spec.paths.items()}
    secret = spec.secret_env if program == spec.main or program in spec.services else None
    given = {"HOST": host, "HOME": home, **program.env, **(secret or {})}
    return given | spec.port_variables(program, ports) | places


async def run_briefly(command: Sequence[str], line: str, running: set[int], **options: Any) -> Outcome | None:
    """Run a command with a line of input. Returns None if it takes too long, or writes too much.

    Its process id is in `running` meanwhile.
    """
    pipe, merged = asyncio.subprocess.PIPE, asyncio.subprocess.STDOUT
    try:
        process = await asyncio.create_subprocess_exec(
            *command, stdin=pipe, stdout=pipe, stderr=merged, start_new_session=True, **options
        )
    except OSError as error:
        return Outcome(False, str(error))
    running.add(process.pid)
    try:
        return await _outcome_of(process, line)
    finally:
        running.discard(process.pid)
        if process.returncode is None:
            trees.send(signal.SIGKILL, reversed(trees.tree_of(process.pid)))
        process._transport.close()  # type: ignore[attr-defined]  # This closes its pipes.


async def _outcome_of(process: asyncio.subprocess.Process, line: str) -> Outcome | None:
    assert process.stdin
    assert process.stdout
    process.stdin.write(f"{line}\n".encode())
    process.stdin.close()
    try:
        async with asyncio.timeout(EXEC_S):
            await process.stdout.readexactly(MAX_EXEC_BYTES)
    except asyncio.IncompleteReadError as end:
        with suppress(TimeoutError):
            return Outcome(
                await asyncio.wait_for(process.wait(), EXEC_S) == 0, end.partial.decode(errors="replace")
            )
    except TimeoutError:
        pass
    return None
