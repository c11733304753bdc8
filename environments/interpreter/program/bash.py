"""A bash that keeps its variables, functions and folder from one cell to the next. It needs no Jupyter."""

from __future__ import annotations

import os
import select
import shlex
import shutil
import signal
import subprocess
from collections.abc import Callable, Iterator
from contextlib import suppress

from . import frames
from .kernels import TICK_S, CellReply, died

PIPE_BYTES = 2**20
# The function that is given the data of each pipe.
Outputs = dict[int, Callable[[bytes], None]]


class BashKernel:
    def __init__(self, cwd: str) -> None:
        if not (bash := shutil.which("bash")):
            raise frames.KernelError(frames.UNAVAILABLE, "The image has no bash.")
        self._cell, self._count = os.path.abspath("cell.sh"), 0
        self._status, status = os.pipe()
        (self._stdout, stdout), (self._stderr, stderr) = os.pipe(), os.pipe()
        # Only an interactive shell abandons a whole command at an interrupt, and lives on.
        self._shell = subprocess.Popen(
            [bash, "--norc", "--noediting", "+H", "-i"],
            stdin=subprocess.PIPE,
            stdout=stdout,
            stderr=subprocess.DEVNULL,  # Its prompts go there.
            bufsize=0,
            pass_fds=[status, stderr],
            cwd=cwd,
            env={**os.environ, "PWD": cwd},
            start_new_session=True,
        )
        for descriptor in (stdout, stderr, status):
            os.close(descriptor)
        # The pipes move to descriptors that cells do not use.
        self._type(
            f"set +o history; unset HISTFILE; exec 253>&{stderr} 254>&{status} {stderr}>&- {status}>&-"
        )

    def run(self, code: str, env: dict[str, str], reply: CellReply) -> Iterator[None]:
        """Source the code in the shell. A status other than 0 is an exception, and `exit` ends the shell."""
        with open(self._cell, "wb") as file:
            file.write(code.encode())
        self._count += 1
        reply.count(self._count)
        variables = "".join(f"{name}={shlex.quote(value)} " for name, value in env.items())
        self._type(f"{variables}source {shlex.quote(self._cell)} </dev/null 2>&253 253>&- 254>&-")
        self._type('builtin echo "$?" >&254')
        outputs: Outputs = {self._stdout: reply.stdout, self._stderr: reply.stderr}
        status = b""
        while not status and self.is_alive():
            yield
            if self._status in select.select([self._status, *outputs], [], [], TICK_S)[0]:
                status = os.read(self._status, 100)
            _copy(outputs)
        if not status:
            _copy(outputs)
            raise died(self._shell.returncode)
        if exit_code := int(status):
            reply.exception("CalledProcessError", f"The last command exited with code {exit_code}.")

    def interrupt(self) -> None:
        self._signal(signal.SIGINT)

    def discard_output(self) -> None:
        _copy(dict.fromkeys([self._stdout, self._stderr], lambda data: None))

    def is_alive(self) -> bool:
        return self._shell.poll() is None

    def kill(self) -> None:
        self._signal(signal.SIGKILL)
        self._shell.communicate()
        for descriptor in (self._stdout, self._stderr, self._status):
            os.close(descriptor)

    def _signal(self, signum: int) -> None:
        with suppress(OSError):
            os.killpg(self._shell.pid, signum)

    def _type(self, line: str) -> None:
        assert self._shell.stdin
        with suppress(BrokenPipeError):
            self._shell.stdin.write(f"{line}\n".encode())


def _copy(outputs: Outputs) -> None:
    """Pass what each pipe holds now to its function, and take the pipes that are closed out of `outputs`."""
    for descriptor in select.select(list(outputs), [], [], 0)[0]:
        if data := os.read(descriptor, PIPE_BYTES):
            outputs[descriptor](data)
        else:
            del outputs[descriptor]
