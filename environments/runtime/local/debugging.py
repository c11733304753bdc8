"""Runs the debug containers that are added to a local pod."""

import asyncio
from collections.abc import Callable
from pathlib import Path

from msgspec.structs import replace

from environments.runtime.local.engine import Bind, Sandbox
from environments.runtime.local.supervisor import ContainerSupervisor
from environments.runtime.pod import DebugContainerStatus, summarize_init_error
from environments.runtime.spec import (
    BUILTIN_IMAGE,
    DEBUG_FOLDER,
    DEBUG_VARIABLE,
    DebugContainer,
    PodSpec,
    ProgramSpec,
)


class DebugContainers:
    """One pod's debug containers. They can be added from `open` until `close`."""

    def __init__(
        self,
        spec: PodSpec,
        sandbox: Sandbox,
        stopping: asyncio.Event,
        supervisors: list[ContainerSupervisor],
        on_change: Callable[[], None],
    ) -> None:
        """Each container joins `supervisors`, so that the pod's limits, pauses and kills apply to it."""
        self._spec, self._sandbox, self._stopping = replace(spec, restart=False), sandbox, stopping
        self._supervisors, self._on_change = supervisors, on_change
        self._folder: Path | None = None
        self._errors: dict[str, str | None] = {}
        self._tasks: list[asyncio.Task[None]] = []

    @property
    def statuses(self) -> tuple[DebugContainerStatus, ...]:
        return tuple(DebugContainerStatus(name, error) for name, error in self._errors.items())

    def open(self, folder: Path) -> list[Bind]:
        """Create the debug folder, and return the main container's bind of it: read-only, with no variable.

        If the pod does not allow debugging, do nothing and return no bind.
        """
        if not self._spec.allows_debugging:
            return []
        folder.mkdir(parents=True)
        folder.chmod(0o777)  # The pod's user may be any.
        self._folder = folder
        return [Bind("", folder, DEBUG_FOLDER, read_only=True)]

    def add(self, container: DebugContainer) -> None:
        """Start the container, unless one has had its name or the pod takes none now."""
        if self._folder and container.name not in self._errors:
            self._record(container.name, None)
            self._tasks.append(asyncio.create_task(self._run(container, self._folder)))

    async def close(self) -> None:
        """Take no more containers, and wait until those that run have ended."""
        self._folder = None
        await asyncio.gather(*self._tasks)

    async def _run(self, container: DebugContainer, folder: Path) -> None:
        """Run the container once, and record its outcome."""
        if container.image != BUILTIN_IMAGE:
            self._record(
                container.name, "The local runtime runs debug containers only from its built-in image"
            )
            return
        # No service can have a name that begins with an underscore.
        program = ProgramSpec(name=f"_{container.name}", image=container.image, command=container.command)
        supervisor = ContainerSupervisor(self._spec, program, self._sandbox, self._stopping, lambda: None)
        self._supervisors.append(supervisor)
        await supervisor.supervise([Bind(DEBUG_VARIABLE, folder, DEBUG_FOLDER, read_only=False)])
        if (code := supervisor.status.get("exit_code")) is not None:
            cause = supervisor.status["start_error"] or summarize_init_error(supervisor.log.tail(1), code)
            self._record(container.name, cause if code else "")

    def _record(self, name: str, error: str | None) -> None:
        self._errors[name] = error
        self._on_change()
