"""Starts, enters and ends one container, with crun."""

import asyncio
import signal
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import msgspec
import psutil

from environments.runtime.local import process_trees, stopping
from environments.runtime.local.containers import init, mounts, oci
from environments.runtime.local.engine import CannotStart, run_exec
from environments.runtime.workloads import ExecResult

POLL_S = 0.002
START_TIMEOUT_S = 60


class CrunContainer:
    """`crun run` stays as the parent of the container's first process, whose id is `pid`."""

    pid = 0

    def __init__(self, crun: str, bundle: Path, state: Path, stop_signal: int) -> None:
        self._crun = (crun, f"--root={state}", "--cgroup-manager=disabled")
        self._bundle, self._name, self._stop_signal = bundle, bundle.name, stop_signal
        self._crun_process: asyncio.subprocess.Process | None = None
        self._init_process: psutil.Process | None = None
        self._exec_pids: set[int] = set()
        self.shared_memory: Path | None = bundle / "shm"

    async def start(self, container: oci.ContainerSpec, output: int) -> None:
        """Run the container, with `output` as its standard output and error. Raises `CannotStart`."""
        config, log, pid_file = (self._bundle / name for name in ("config.json", "log", "pid"))
        config.touch(0o600)
        oci_config = oci.build_config(container)
        config.write_bytes(msgspec.json.encode(oci_config))
        self._process_config = oci.exec_config(container)
        self._crun_process = await asyncio.create_subprocess_exec(
            *(*self._crun, f"--log={log}", "--log-format=json"),
            *("run", "--keep", f"--bundle={self._bundle}", f"--pid-file={pid_file}", self._name),
            stdin=asyncio.subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            env={},
            start_new_session=True,
        )
        async with asyncio.timeout(START_TIMEOUT_S):
            while self._crun_process.returncode is None and not _read_pid(pid_file):
                await asyncio.sleep(POLL_S)
        if not (pid := _read_pid(pid_file)):
            cause = f"crun exited with code {self._crun_process.returncode}"
            with suppress(OSError, IndexError, KeyError, msgspec.DecodeError):
                cause = msgspec.json.decode(log.read_bytes().splitlines()[-1])["msg"]
            raise CannotStart(cause)
        self.pid = pid
        with suppress(psutil.Error):  # It may have ended already.
            first = psutil.Process(pid)
            self._init_process = first if first.ppid() == self._crun_process.pid else None

    async def wait(self) -> int:
        """Return the exit code once every process has ended. A signal counts as 128 plus its number."""
        assert self._crun_process
        code = await self._crun_process.wait()
        return code if code >= 0 else 128 - code

    def processes(self) -> list[psutil.Process]:
        """Return the first process with its descendants, and then what `execute` is running."""
        if not (self._init_process and self._init_process.is_running()):
            return []
        executed = [each for crun in self._exec_pids.copy() for each in process_trees.tree_of(crun)[1:]]
        return process_trees.tree_of(self.pid) + executed

    async def stop(self) -> None:
        """Send the processes the stop signal. The init is paused meanwhile, as its exit would kill them."""
        first = self.processes()[:1]
        if self._process_config["args"][0] == init.S6_INIT or len(self.processes()) < 2:
            process_trees.send_signal(self._stop_signal, first)
            return
        process_trees.send_signal(signal.SIGSTOP, first)
        await stopping.stop_all(lambda: self.processes()[1:], self._stop_signal)
        process_trees.send_signal(signal.SIGCONT, first)

    def kill(self) -> None:
        """Kill the first process, which makes the kernel kill the rest."""
        process_trees.send_signal(signal.SIGKILL, filter(None, [self._init_process]))

    async def execute(self, command: Sequence[str], line: str) -> ExecResult | None:
        """Run a command in the container with `line` as input. Returns None on a timeout or long output."""
        # Given only a command, crun would leave out the container's resource limits.
        with tempfile.NamedTemporaryFile(dir=mounts.STAGING, buffering=0) as process:
            process.write(msgspec.json.encode(self._process_config | {"args": command}))
            arguments = [*self._crun, "exec", f"--process={process.name}", self._name]
            return await run_exec(arguments, line, self._exec_pids, env={})

    async def close(self) -> None:
        """Kill what is left of the container, and wait until crun has exited."""
        self.kill()
        if self._crun_process:
            if not self.pid and self._crun_process.returncode is None:
                process_trees.send_signal(signal.SIGKILL, process_trees.tree_of(self._crun_process.pid))
            await self._crun_process.wait()


def _read_pid(file: Path) -> int:
    """Return the process id in a pid file, or 0 if the file is not written yet."""
    with suppress(OSError, ValueError):
        return int(file.read_text())
    return 0
