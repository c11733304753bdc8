"""A shell that waits inside a sandbox, so that the node can start a command there as an exec does."""

import asyncio
import secrets
import shlex
import socket
from collections.abc import Sequence

from environments.runtime.workloads import EXEC_S, MAX_EXEC_BYTES, Outcome

# Before the main command: leaves a second shell reading the first one's input, and says that it has.
LEAVE_BEHIND = "exec 3<&0 && (/bin/sh -s <&3 >&3 2>&3 3<&- &) && echo >&3 && exec 3<&-"


class Shell:
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader, self.writer = reader, writer
        self._turn = asyncio.Lock()
        self._is_waiting = False

    @classmethod
    async def on(cls, line: socket.socket) -> "Shell":
        return cls(*await asyncio.open_unix_connection(sock=line, limit=MAX_EXEC_BYTES))

    async def execute(self, command: Sequence[str], line: str) -> Outcome | None:
        end = secrets.token_hex(8)
        script = f"printf '%s\\n' {shlex.quote(line)} | {shlex.join(command)}; echo {end}$?\n"
        try:
            async with asyncio.timeout(EXEC_S), self._turn:
                self._is_waiting = self._is_waiting or bool(await self._reader.readline())
                self.writer.write(script.encode())
                output = (await self._reader.readuntil(end.encode()))[: -len(end)]
                return Outcome(await self._reader.readline() == b"0\n", output.decode(errors="replace"))
        except (asyncio.IncompleteReadError, ConnectionError):
            return Outcome(False, "The shell that waits in the pod has been killed")
        except (TimeoutError, asyncio.LimitOverrunError, ValueError):
            return None
