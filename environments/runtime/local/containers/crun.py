"""Starts, enters and ends one container, with crun."""

import asyncio
import signal
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import msgspec
import psutil

from environments.runtime.local import stopping, trees
from environments.runtime.local.containers import init, mounts, oci
from environments.runtime.local.engine import CannotStart, run_briefly
from environments.runtime.workloads import Outcome

POLL_S = 0.002
START_S = 60


class CrunContainer:
    """`crun run` stays as the parent of the container's first process, whose id is `pid`."""

    pid = 0

    def __init__(self, crun: str, bundle: Path, state: Path, stop_signal: int) -> None:
        self._crun = (crun, f"--root={state}", "--cgroup-manager=disabled")
        self._bundle, self._name, self._stop_signal = bundle, bundle.name, stop_signal
        self._parent: asyncio.subprocess.Process | None = None
        self._first: psutil.Process | None = None
        self._executing: set[int] = set()
        self.shared_memory: Path | None = bundle / "shm"

    async def start(self, container: oci.Container, output: int) -> None:
        """Run the container, with `output` as its standard output and error. Raises CannotStart."""
        config, log, pid_file = (self._bundle / name for name in ("config.json", "log", "pid"))
        config.touch(0o600)
        config.write_bytes(msgspec.json.encode(described := oci.config(container)))
        self._process = described["process"]
        self._parent = await asyncio.create_subprocess_exec(
            *(*self._crun, f"--log={log}", "--log-format=json"),
            *("run", "--keep", f"--bundle={self._bundle}", f"--pid-file={pid_file}", self._name),
            stdin=asyncio.subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            env={},
            start_new_session=True,
        )
        async with asyncio.timeout(START_S):
            while self._parent.returncode is None and not _pid_in(pid_file):
                await asyncio.sleep(POLL_S)
        if not (pid := _pid_in(pid_file)):
            cause = f"crun exited with code {self._parent.returncode}"
            with suppress(OSError, IndexError, KeyError, msgspec.DecodeError):
                cause = msgspec.json.decode(log.read_bytes().splitlines()[-1])["msg"]
            raise CannotStart(cause)
        self.pid = pid
        with suppress(psutil.Error):  # It may have ended already.
            self._first = first if (first := psutil.Process(pid)).ppid() == self._parent.pid else None

    async def wait(self) -> int:
        """Return the exit code once every process has ended. A signal counts as 128 plus its number."""
        assert self._parent
        code = await self._parent.wait()
        return code if code >= 0 else 128 - code

    def processes(self) -> list[psutil.Process]:
        """Return the first process with its descendants, and then what `execute` is running."""
        if not (self._first and self._first.is_running()):
            return []
        executed = [each for crun in self._executing.copy() for each in trees.tree_of(crun)[1:]]
        return trees.tree_of(self.pid) + executed

    async def stop(self) -> None:
        """Ask the processes to stop. The init is held meanwhile, since its exit would kill them all."""
        first = self.processes()[:1]
        if self._process["args"][0] == init.IMAGES_OWN or len(self.processes()) < 2:
            trees.send(self._stop_signal, first)
            return
        trees.send(signal.SIGSTOP, first)
        await stopping.stop_all(lambda: self.processes()[1:], self._stop_signal)
        trees.send(signal.SIGCONT, first)

    def kill(self) -> None:
        """Kill the first process, which makes the kernel kill the rest."""
        trees.send(signal.SIGKILL, filter(None, [self._first]))

    async def execute(self, command: Sequence[str], line: str) -> Outcome | None:
        # Given only a command, crun would leave out the container's resource limits.
        with tempfile.NamedTemporaryFile(dir=mounts.STAGING, buffering=0) as process:
            process.write(msgspec.json.encode(self._process | {"args": command}))
            arguments = [*self._crun, "exec", f"--process={process.name}", self._name]
            return await run_briefly(arguments, line, self._executing, env={})

    async def close(self) -> None:
        """Kill what is left of the container, and wait until crun has exited."""
        self.kill()
        if self._parent:
            if not self.pid and self._parent.returncode is None:
                trees.send(signal.SIGKILL, trees.tree_of(self._parent.pid))
            await self._parent.wait()


def _pid_in(file: Path) -> int:
    with suppress(OSError, ValueError):
        return int(file.read_text())
    return 0
