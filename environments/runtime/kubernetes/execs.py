"""An exec: a WebSocket on which each message begins with the number of its channel."""

import json
import time
from collections.abc import Sequence

from environments.runtime.kubernetes.client import Client
from environments.runtime.spec import MAIN
from environments.runtime.workloads import EXEC_S, MAX_EXEC_BYTES, Outcome, RuntimeUnavailable

PROTOCOL = "v4.channel.k8s.io"
STDIN, STATUS = b"\0", b"\3"
# From a container runtime. Any other failure without an exit code may be the way there.
NEVER_RAN = ("no such file", "not found in $path", "exec format error", "permission denied")


def execute(client: Client, path: str, command: Sequence[str], line: str) -> Outcome:
    query = [("container", MAIN), *((stream, "true") for stream in ("stdin", "stdout", "stderr"))]
    output, deadline = b"", time.monotonic() + EXEC_S
    with client.socket(path, [*query, *(("command", word) for word in command)], PROTOCOL) as socket:
        socket.send_binary(STDIN + line.encode() + b"\n")
        while time.monotonic() < deadline and isinstance(message := socket.recv(), bytes):
            if message.startswith(STATUS) and message[1:]:
                return _outcome(json.loads(message[1:]), output.decode(errors="replace"))
            output = (output + message[1:])[-MAX_EXEC_BYTES:]
    raise RuntimeUnavailable("The exec ended without a result.")


def _outcome(status: dict[str, str], output: str) -> Outcome:
    message = status.get("message", "")
    if status.get("status") == "Success" or status.get("reason") == "NonZeroExitCode":
        return Outcome(status["status"] == "Success", output)
    if any(words in message.lower() for words in NEVER_RAN):
        return Outcome(False, output + message)
    raise RuntimeUnavailable(f"The exec failed: {message[:500]}")
