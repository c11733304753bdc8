"""Runs a command in a pod, over a WebSocket on which each message begins with its channel's number."""

import json
import time
from collections.abc import Sequence

from environments.runtime.kubernetes.client import KubernetesClient
from environments.runtime.spec import MAIN
from environments.runtime.workloads import EXEC_TIMEOUT_S, MAX_EXEC_BYTES, ExecResult, RuntimeUnavailable

PROTOCOL = "v4.channel.k8s.io"
STDIN, STATUS = b"\0", b"\3"
# A container runtime's errors for a command that cannot start. Any other error may be the connection's.
START_ERRORS = ("no such file", "not found in $path", "exec format error", "permission denied")


def execute(client: KubernetesClient, path: str, command: Sequence[str], line: str) -> ExecResult:
    """Run a command in the main container with `line` as stdin. Raises RuntimeUnavailable for a timeout."""
    query = [("container", MAIN), ("stdin", "true"), ("stdout", "true"), ("stderr", "true")]
    query += [("command", word) for word in command]
    output, deadline = b"", time.monotonic() + EXEC_TIMEOUT_S
    with client.open_websocket(path, query, PROTOCOL) as socket:
        socket.send_binary(STDIN + line.encode() + b"\n")
        while time.monotonic() < deadline and isinstance(message := socket.recv(), bytes):
            if message.startswith(STATUS) and message[1:]:
                return _read_result(json.loads(message[1:]), output.decode(errors="replace"))
            output = (output + message[1:])[-MAX_EXEC_BYTES:]
    raise RuntimeUnavailable("The exec ended without a result.")


def _read_result(status: dict[str, str], output: str) -> ExecResult:
    """Turn an exec's final status into its result. Raises RuntimeUnavailable unless the command caused it."""
    message = status.get("message", "")
    if status.get("status") == "Success" or status.get("reason") == "NonZeroExitCode":
        return ExecResult(status["status"] == "Success", output)
    if any(text in message.lower() for text in START_ERRORS):
        return ExecResult(False, output + message)
    raise RuntimeUnavailable(f"The exec failed: {message[:500]}")
