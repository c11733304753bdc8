"""Carries out one request of Kimo's. It imports little, since every cell waits for it to start."""

from __future__ import annotations

import json
import os
import socket
import sys
from contextlib import suppress
from typing import Any

from . import frames
from .contexts import (
    MARKER_VARIABLE,
    ContextError,
    ContextSettings,
    ContextStore,
    UnknownContext,
    default_name,
    kill_marked,
    workspace,
)

RUN_SERVER = "import sys; sys.path.insert(0, sys.argv[1]); from kimo_interpreter import server; server.main()"
# The languages whose default contexts are listed before their first use.
LISTED_LANGUAGES = ("python", "bash", "javascript")
SERVER_GONE = "The context was restarted or removed, or its process was killed. Its variables are lost."


def main(home: str, request: dict[str, Any]) -> int:
    """Run the cell that is left on stdin, or print the JSON reply to another call. Return the exit code."""
    store = ContextStore(home)
    if request["call"] == "run":
        return _run_cell(store, request, sys.stdin.buffer.read().decode())
    try:
        with store.locked():
            reply: dict[str, Any] = {"contexts": [each._asdict() for each in _manage(store, request)]}
    except ContextError as error:
        reply = {"error": str(error), "is_unknown": isinstance(error, UnknownContext)}
    print(json.dumps(reply))
    return 0


def _manage(store: ContextStore, request: dict[str, Any]) -> list[ContextSettings]:
    """Create, restart, remove or list contexts, and return those that the call was about."""
    if request["call"] == "create":
        return [store.ensure(request["context"], request["language"], request["cwd"])]
    if request["call"] == "restart":
        return [store.stop(request["context"])]
    if request["call"] == "remove":
        return [store.remove(request["context"])]
    defaults = (ContextSettings(default_name(each), each, workspace()) for each in LISTED_LANGUAGES)
    return list({each.name: each for each in (*defaults, *store.list_all())}.values())


def _run_cell(store: ContextStore, request: dict[str, Any], code: str) -> int:
    """Have the context's server run the code, and pass on its output. Return 1 after an exception, or 0."""
    try:
        with store.locked():
            context = store.ensure(request["context"], request["language"], request["cwd"])
            connection = _connect(store.folder(context.name), context)
    except ContextError as error:
        _write(frames.encode_exception(frames.UNAVAILABLE, str(error)))
        return 1
    has_raised = False
    with suppress(ConnectionError), connection, connection.makefile("rb") as replies:
        connection.sendall(json.dumps({**request, "code": code}).encode() + b"\n")
        while len(header := replies.read(frames.HEADER.size)) == frames.HEADER.size:
            kind, size = frames.HEADER.unpack(header)
            data = replies.read(size)
            if kind == frames.END:
                return int(has_raised)
            has_raised |= kind == frames.EXCEPTION
            _write(data if kind == frames.STDERR else frames.encode(kind, data), kind == frames.STDERR)
    _write(frames.encode_exception(frames.DIED, SERVER_GONE))
    return 1


def _write(data: bytes, to_stderr: bool = False) -> None:
    stream = (sys.stderr if to_stderr else sys.stdout).buffer
    stream.write(data)
    stream.flush()


def _connect(folder: str, context: ContextSettings) -> socket.socket:
    """Return a connection to the context's server, which is started unless it runs. Needs the lock."""
    connection, address = socket.socket(socket.AF_UNIX), f"{folder}/server"
    try:
        connection.connect(address)
    except (FileNotFoundError, ConnectionRefusedError) as error:
        if isinstance(error, ConnectionRefusedError):
            _write(b"The context's process had been killed, so its variables are lost.\n", to_stderr=True)
            os.remove(address)
        kill_marked(folder)
        os.makedirs(folder, exist_ok=True)
        with socket.socket(socket.AF_UNIX) as listener:
            listener.bind(address)
            listener.listen(64)
            _start_server(listener, folder, context)
        connection.connect(address)
    return connection


def _start_server(listener: socket.socket, folder: str, context: ContextSettings) -> None:
    """Start the server on that socket, as a daemon that the guest does not count as part of this run."""
    import subprocess

    env = {**os.environ, MARKER_VARIABLE: folder}
    if env.get("HOME") == env.get("WORKSPACE") and "WORKSPACE_ALIAS" in env:
        env["HOME"] = env["WORKSPACE_ALIAS"]
        env["PATH"] = env.get("PATH", os.defpath).replace(
            f"{env['WORKSPACE']}/.local/", f"{env['HOME']}/.local/"
        )
    program = os.path.dirname(os.path.dirname(__file__))
    command = [sys.executable, "-c", RUN_SERVER, program, context.language, context.cwd]
    # The shell exits at once, so that the server is no child of this process. Its stdin is the socket.
    subprocess.run(
        ["/bin/sh", "-c", 'exec 3<&0; "$@" <&3 3<&- &', "sh", *command],
        stdin=listener.fileno(),
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        cwd=folder,
        env=env,
        start_new_session=True,
    )
