"""The daemon of one context. It runs its clients' cells in turn, in a kernel that it starts when needed."""

from __future__ import annotations

import json
import os
import select
import signal
import socket
import sys
import time
from contextlib import suppress
from typing import Any

from . import frames
from .bash import BashKernel
from .kernels import CellReply, Kernel
from .launching import start_jupyter_kernel

# A kernel ignores an interrupt that comes before the cell has begun, so it is repeated.
INTERRUPT_EVERY_S = 1
MAX_INTERRUPTS = 10
DIED_WHILE_IDLE = b"The kernel had ended since the last run, so its variables are lost.\n"
WAS_KILLED = b"The kernel was restarted because it ignored an interrupt, so its variables are lost.\n"


def main() -> None:
    """Serve the socket that is this process's stdin, until its file in the current folder is removed."""
    for signum in (signal.SIGINT, signal.SIGQUIT):  # A shell starts a daemon with these ignored.
        signal.signal(signum, signal.SIG_DFL)
    listener = socket.socket(fileno=os.dup(0))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    ContextServer(listener, *sys.argv[2:]).serve()


class ContextServer:
    def __init__(self, listener: socket.socket, language: str, cwd: str) -> None:
        self._listener, self._language, self._cwd = listener, language, cwd
        self._kernel: Kernel | None = None
        self._notice = b""

    def serve(self) -> None:
        """Answer each client in turn. Kill the kernel and return once no client could connect any more."""
        try:
            while os.path.exists("server"):
                if self._kernel:
                    self._kernel.discard_output()
                if _is_readable(self._listener, timeout_s=1):
                    with self._listener.accept()[0] as connection:
                        self._answer(connection)
        finally:
            self._kill_kernel()

    def _answer(self, connection: socket.socket) -> None:
        """Read a client's request, and send it the output of its cell, or the reason why there is none."""
        reply, line = CellReply(connection), b""
        with suppress(OSError), connection.makefile("rb") as requests:
            line = requests.readline()
        if not line.endswith(b"\n"):
            return
        try:
            self._run(json.loads(line), connection, reply)
        except frames.KernelError as error:
            self._kill_kernel()
            reply.exception(error.name, str(error))
        except Exception as error:  # A package of the image is broken, or the disk is full.
            self._kill_kernel()
            reply.exception(frames.UNAVAILABLE, f"The kernel cannot be used: {error!r}")
        reply.send(frames.encode(frames.END))

    def _run(self, request: dict[str, Any], connection: socket.socket, reply: CellReply) -> None:
        """Run the cell, and interrupt it if its client goes away.

        A cell that ignores this may go on until the next one is waiting, and then loses its kernel.
        """
        kernel = self._ensure_kernel(request)
        if _is_readable(connection):  # A client sends nothing more, so it has been killed.
            return
        if self._notice:
            reply.stderr(self._notice)
            self._notice = b""
        interrupts, interrupted_at = 0, float("-inf")
        for _ in kernel.run(request["code"], request["env"], reply):
            if time.monotonic() - interrupted_at < INTERRUPT_EVERY_S or not _is_readable(connection):
                continue
            if interrupts >= MAX_INTERRUPTS and _is_readable(self._listener):
                self._kill_kernel()
                self._notice = WAS_KILLED
                return
            self._notice = DIED_WHILE_IDLE  # In case the interrupt ends the kernel.
            kernel.interrupt()
            interrupts, interrupted_at = interrupts + 1, time.monotonic()
        self._notice = b""

    def _ensure_kernel(self, request: dict[str, Any]) -> Kernel:
        """Return the kernel, after starting one if none is alive. Raises KernelError."""
        if self._kernel and not self._kernel.is_alive():
            self._kill_kernel()
            self._notice = DIED_WHILE_IDLE
        if self._kernel:
            self._kernel.discard_output()
        elif not os.access(self._cwd, os.X_OK):
            raise frames.KernelError(frames.UNAVAILABLE, f"The folder {self._cwd} cannot be entered.")
        elif self._language == "bash":
            self._kernel = BashKernel(self._cwd)
        else:
            self._kernel = start_jupyter_kernel(self._language, self._cwd, request["packages"])
        return self._kernel

    def _kill_kernel(self) -> None:
        if self._kernel:
            self._kernel.kill()
        self._kernel = None


def _is_readable(endpoint: socket.socket, timeout_s: float = 0) -> bool:
    return bool(select.select([endpoint], [], [], timeout_s)[0])
