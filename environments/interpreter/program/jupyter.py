"""A Jupyter kernel of any language, driven with jupyter-client."""

from __future__ import annotations

import json
import os
import queue
import re
import subprocess
import threading
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import zmq
from jupyter_client.kernelspec import KernelSpec
from jupyter_client.manager import KernelManager

from . import frames
from .kernels import TICK_S, CellReply, died

COLORS = re.compile(r"\x1b\[[0-9;]*[a-zA-Z]")
RESULT_MESSAGES = ("execute_result", "display_data", "update_display_data")
# Code that gives the kernel a cell's variables, and with `{}` takes them back. `%s` is a string of JSON.
SET_PYTHON_ENV = "__import__('kimo_interpreter.ipython').ipython.set_cell_env(%s)"
SET_JAVASCRIPT_ENV = """void ((env, key) => {
  const old = globalThis[key] ?? {};
  for (const name in old) old[name] === undefined ? delete process.env[name] : process.env[name] = old[name];
  globalThis[key] = Object.fromEntries(Object.keys(env).map((name) => [name, process.env[name]]));
  Object.assign(process.env, env);
})(JSON.parse(%s), Symbol.for("kimo.env"))"""
SET_ENV = {"python": SET_PYTHON_ENV, "javascript": SET_JAVASCRIPT_ENV, "typescript": SET_JAVASCRIPT_ENV}


class GivenSpecManager(KernelManager):
    """A manager for a kernel spec that need not be installed."""

    given_spec: KernelSpec

    @property
    def kernel_spec(self) -> KernelSpec:
        return self.given_spec


class JupyterKernel:
    def __init__(self, spec: KernelSpec, language: str, cwd: str) -> None:
        """Start the kernel, and wait until it answers. Raises KernelError if it exits first."""
        self._language = language
        # Not every kernel can listen on Unix sockets.
        sockets = {"transport": "ipc", "ip": os.path.abspath("kernel")} if language == "python" else {}
        self._manager = GivenSpecManager(connection_file=os.path.abspath("kernel.json"), **sockets)
        self._manager.given_spec = spec
        env = {**os.environ, "PWD": cwd}
        self._manager.start_kernel(cwd=cwd, env=env, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE)
        self._process: subprocess.Popen[bytes] = self._manager.provisioner.process  # type: ignore[union-attr]
        last_lines: deque[bytes] = deque(maxlen=1)
        reader = threading.Thread(target=self._keep_last_line, args=[last_lines], daemon=True)
        reader.start()
        self._client = self._manager.client(context=zmq.Context())
        self._client.context.setsockopt(zmq.RCVHWM, 0)  # At that mark, the kernel would drop output.
        self._client.start_channels(stdin=False, hb=False, control=False)
        try:
            self._client.wait_for_ready()
        except RuntimeError:
            self.kill()
            reader.join(timeout=1)
            cause = b"".join(last_lines).decode(errors="replace").strip()
            raise frames.KernelError(frames.UNAVAILABLE, f"The kernel did not start. {cause}") from None

    def run(self, code: str, env: dict[str, str], reply: CellReply) -> Iterator[None]:
        """Run a cell, with its variables set before it and taken back after it."""
        if env and self._language not in SET_ENV:
            reply.exception(frames.UNAVAILABLE, f"A run in {self._language} cannot have its own variables.")
            return
        if env:
            self._set_env(env)
        for kind, content in self._execute(code):
            _forward(kind, content, reply)
            yield
        if env:
            self._set_env({})

    def interrupt(self) -> None:
        self._manager.interrupt_kernel()

    def discard_output(self) -> None:
        for channel in (self._client.iopub_channel, self._client.shell_channel):
            for _ in range(10_000):  # A thread may write as fast as this reads.
                if not channel.socket.poll(0):
                    break
                channel.socket.recv_multipart()

    def is_alive(self) -> bool:
        return self._process.poll() is None

    def kill(self) -> None:
        self._client.stop_channels()
        self._client.context.destroy(linger=0)
        self._manager.shutdown_kernel(now=True)

    def _set_env(self, env: dict[str, str]) -> None:
        """Give the kernel these variables in place of the last cell's. No interrupt can come in between."""
        for _ in self._execute(SET_ENV[self._language] % json.dumps(json.dumps(env)), silent=True):
            pass

    def _execute(self, code: str, silent: bool = False) -> Iterator[tuple[str, dict[str, Any]]]:
        """Yield the type and content of each message about the code, or ("", {}) when none has come."""
        options = {"store_history": not silent, "allow_stdin": False, "stop_on_error": False}
        request_id, has_raised = self._client.execute(code, silent=silent, **options), False
        # Deno may say that it is idle before it has sent all output. An empty next cell waits for the rest.
        needs_barrier, last_id = self._language != "python" and not silent, request_id
        while True:
            try:
                message = self._client.iopub_channel.get_msg(timeout=TICK_S)
            except queue.Empty:
                if not self.is_alive():
                    raise died(self._process.returncode) from None
                yield "", {}
                continue
            parent_id = message["parent_header"].get("msg_id")
            if parent_id == last_id and message["content"].get("execution_state") == "idle":
                if not needs_barrier:
                    break
                needs_barrier, last_id = False, self._client.execute("", silent=True, store_history=False)
            is_own = parent_id == request_id
            has_raised |= is_own and message["msg_type"] == "error"
            yield (message["msg_type"], message["content"]) if is_own else ("", {})
        if not has_raised and (outcome := self._receive_outcome(request_id)).get("status") == "error":
            yield "error", {"ename": "Error", "evalue": "", "traceback": [], **outcome}

    def _receive_outcome(self, request_id: str) -> dict[str, Any]:
        """Return the kernel's reply to a request that it has finished, or {} if that does not come."""
        with suppress(queue.Empty):
            while message := self._client.shell_channel.get_msg(timeout=1):
                if message["parent_header"].get("msg_id") == request_id:
                    return message["content"]
        return {}

    def _keep_last_line(self, last_lines: deque[bytes]) -> None:
        """Read the kernel's own standard error until it ends, and keep the last line."""
        with suppress(OSError, ValueError):
            while self._process.stderr and (line := self._process.stderr.readline(1000)):
                last_lines.append(line)


def _forward(kind: str, content: dict[str, Any], reply: CellReply) -> None:
    """Send the part of a kernel's message that belongs to the cell's output."""
    if kind == "stream":
        (reply.stderr if content["name"] == "stderr" else reply.stdout)(frames.to_utf8(content["text"]))
    elif kind in RESULT_MESSAGES:
        reply.result(content["data"], is_main=kind == "execute_result")
    elif kind == "execute_input":
        reply.count(content["execution_count"])
    elif kind == "error":
        reply.exception(content["ename"], content["evalue"], COLORS.sub("", "\n".join(content["traceback"])))
