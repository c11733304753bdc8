"""Runs pods as plain processes with no isolation, on a machine that allows no containers.

It runs only Kimo's own code, which is the demos and the helper pods, unless the operator overrides that.
"""

import asyncio
import os
import secrets
import signal
import sys
from collections.abc import AsyncIterator, Collection, Sequence
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from subprocess import DEVNULL
from typing import Any

import psutil

from environments.runtime.local import engine, process_trees, stopping
from environments.runtime.local.engine import Bind, CannotPull, CannotStart, Streams
from environments.runtime.spec import BUILTIN_IMAGE, DEFAULT_PATH, VOLUME_FOLDER, PodSpec, ProgramSpec
from environments.runtime.workloads import ExecResult, Isolation
from kimo.core.child_processes import PidRegistry, signal_group

LOOPBACK = "127.0.0.1"
WILDCARD_ADDRESSES = ("0.0.0.0", "::")
MARKER_VARIABLE = "KIMO_POD"
PATH = os.pathsep.join([str(Path(sys.executable).parent), DEFAULT_PATH])
DEMO_COMMAND = ("python3", "app.py")


class PlainEngine:
    def __init__(self, isolation: Isolation, state: Path, store: Path, demos: Collection[Path]) -> None:
        """`demos` are Kimo's own copies of each demo's app.py."""
        self.isolation, self._store = isolation, store
        self._demos = {demo.read_text(): demo for demo in demos}
        self._ledger = PidRegistry(state / "pids")
        self._ledger.kill_leftovers()

    def rejection_reason(self, spec: PodSpec) -> str:
        """Return why the pod may not run unisolated, or "" for a helper, a demo, or if all code may run."""
        if {alias for mount in spec.mounts for alias in mount.aliases} - {VOLUME_FOLDER}:
            return f"A volume at a path of its own needs a container, and {self.isolation.problem}"
        may_run = self.isolation.is_optional or spec.is_helper or self._find_demo(spec)
        return "" if may_run else self.isolation.demos_only_message

    def machine_ports(self, spec: PodSpec, *, is_deployed: bool) -> list[str]:
        return list(spec.port_numbers)

    def chown_to_pod_user(self, path: Path) -> None:
        """Do nothing, since pods run as the node's own user."""

    def sandbox(self, spec: PodSpec, folder: Path, store: Path) -> "PlainSandbox":
        demo = None if self.isolation.is_optional else self._find_demo(spec)
        return PlainSandbox(spec, self.isolation, self._ledger, demo)

    async def collect_images(self, unused_s: float) -> None:
        """Do nothing, since it has no images."""

    def _find_demo(self, spec: PodSpec) -> Path | None:
        """Return the demo that the pod runs unchanged, if any. A variable could make it run other code."""
        names = {*spec.env, *(spec.secret_env or ())} - {"FLAG", "NPM_CONFIG_PREFIX", "VOLUME", "KIMO_MOUNTS"}
        if spec.command != DEMO_COMMAND or names or spec.services or spec.init_container:
            return None
        if spec.scratch is not None:
            return self._demos.get(spec.scratch.get("app.py", ""))
        with suppress(OSError, ValueError, IndexError):
            return self._demos.get((self._store / spec.mounts[0].path / "app.py").read_text())
        return None


class PlainSandbox:
    guest_address = failure_hint = ""
    shares_ip = shares_pids = True

    def __init__(self, spec: PodSpec, isolation: Isolation, ledger: PidRegistry, demo: Path | None) -> None:
        self._spec, self._isolation, self._ledger, self._demo = spec, isolation, ledger, demo
        self.ip, self.ports, self.inner_ports, self.warning = "", dict[str, int](), dict[str, int](), ""
        self.on_refusals: Any = None

    async def pull(self, report: Any) -> None:
        """Pull nothing, and raise CannotPull if the pod needs any image but the built-in one, or buildah."""
        for program in (self._spec.main, *self._spec.services):
            if program.image != BUILTIN_IMAGE or self._spec.is_builder:
                name = "buildah" if self._spec.is_builder else program.image
                raise CannotPull(f"{name} needs a container, and {self._isolation.problem}")

    async def open(self, binds: list[Bind], public_host: str, machine_ports: dict[str, int]) -> None:
        """Choose the pod's listening address: `public_host` if it has a public port, else loopback."""
        self._host = public_host if any(port.public for port in self._spec.ports) else LOOPBACK
        self.ip = LOOPBACK if self._host in WILDCARD_ADDRESSES else self._host
        self.inner_ports = machine_ports
        self.ports = {port.name: machine_ports[port.name] for port in self._spec.ports}

    @asynccontextmanager
    async def run(
        self, program: ProgramSpec, binds: list[Bind], output: int
    ) -> AsyncIterator["PlainContainer"]:
        """Start the program as a process group, and kill all that it started when the block ends."""
        # Nothing is mounted, so each folder is where it is on the machine.
        in_place = [bind._replace(folder=str(bind.source)) for bind in binds]
        host = LOOPBACK if program in self._spec.services else self._host
        env = {"PATH": PATH, "LANG": "C.UTF-8", MARKER_VARIABLE: secrets.token_hex(16)}
        env |= engine.build_env(self._spec, program, in_place, host, self.inner_ports)
        env = {name: _to_machine_path(value, binds) for name, value in env.items()}
        # A demo runs from Kimo's own copy, so that no other file of its workspace is imported.
        is_demo = self._demo and not program.name
        command = (sys.executable, "-I", str(self._demo)) if is_demo else program.command
        options: dict[str, Any] = {"env": env, "cwd": engine.home_folder(in_place)}
        try:
            process = await asyncio.create_subprocess_exec(
                *command, stdin=DEVNULL, stdout=output, stderr=output, start_new_session=True, **options
            )
        except OSError as error:
            raise CannotStart(f"{command[0]}: {error.strerror}") from None
        exec_error = self._isolation.demos_only_message if self._demo else ""
        container = PlainContainer(process, binds, options, exec_error)
        self._ledger.add(process.pid)
        try:
            yield container
        finally:
            container.kill()
            self._ledger.remove(process.pid)

    async def connect(self, port: int) -> Streams:
        return await asyncio.open_connection(self.ip if port in self.ports.values() else LOOPBACK, port)

    async def set_egress(self, allowed: bool | tuple[str, ...]) -> None:
        """Raise OSError, since the pod uses the machine's own network."""
        raise OSError(self._isolation.problem)

    async def wait_for_network_loss(self) -> None:
        """Wait for ever, since the pod uses the machine's own network."""
        await asyncio.Event().wait()

    async def aclose(self) -> None:
        """Do nothing, since the pod has only its processes."""


class PlainContainer:
    shared_memory: Path | None = None

    def __init__(
        self, process: asyncio.subprocess.Process, binds: list[Bind], options: dict[str, Any], exec_error: str
    ) -> None:
        """`options` has the command's env and cwd. With an `exec_error`, every exec fails with that."""
        self._process, self._binds, self._options, self._exec_error = process, binds, options, exec_error
        self.pid = process.pid

    async def wait(self) -> int:
        """Return the command's exit code once it has ended. A signal counts as 128 plus its number."""
        code = await self._process.wait()
        return code if code >= 0 else 128 - code

    def processes(self) -> list[psutil.Process]:
        """Return the command's process tree, and any daemons that have inherited its marker variable."""
        tree = process_trees.tree_of(self.pid) if self._process.returncode is None else []
        marked = process_trees.find_by_variable(MARKER_VARIABLE, self._options["env"][MARKER_VARIABLE])
        return list(dict.fromkeys(tree + marked))

    async def stop(self) -> None:
        await stopping.stop_all(self.processes, signal.SIGTERM)

    def kill(self) -> None:
        process_trees.send_signal(signal.SIGKILL, self.processes())
        signal_group(self.pid, signal.SIGKILL)

    async def execute(self, command: Sequence[str], line: str) -> ExecResult | None:
        if self._exec_error:
            return ExecResult(False, self._exec_error)
        arguments = [_to_machine_path(word, self._binds) for word in command]
        return await engine.run_exec(arguments, line, set(), **self._options)


def _to_machine_path(path: str, binds: list[Bind]) -> str:
    """Return the machine's own path for one that is under a bind, and any other text as it is."""
    for bind in binds:
        if f"{path}/".startswith(f"{bind.folder}/"):
            return str(bind.source) + path.removeprefix(bind.folder)
    return path
