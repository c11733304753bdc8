"""Kimo's end of the node's socket."""

import asyncio
import socket
from collections.abc import AsyncIterator, Generator
from contextlib import asynccontextmanager, closing
from pathlib import Path
from typing import Any

import msgspec

from environments.runtime.local import protocol
from environments.runtime.workloads import RuntimeUnavailable

TIMEOUT_S = 5


class Client:
    def __init__(self, node_socket: Path) -> None:
        self.node_socket = node_socket

    def ask(self, request: protocol.Request, shape: Any, timeout_s: float = TIMEOUT_S) -> Any:
        with closing(self.answers(request, shape, timeout_s)) as answers:
            return next(answers)

    def answers(
        self, request: protocol.Request, shape: Any, timeout_s: float = TIMEOUT_S
    ) -> Generator[Any, None, None]:
        try:
            with socket.socket(socket.AF_UNIX) as connection, connection.makefile("rb") as lines:
                connection.settimeout(timeout_s)
                connection.connect(str(self.node_socket))
                connection.sendall(msgspec.json.encode(request) + b"\n")
                for line in lines:
                    yield msgspec.json.decode(line, type=shape)
        except (OSError, msgspec.DecodeError) as error:
            raise RuntimeUnavailable(f"The local node cannot be reached: {error}") from None
        raise RuntimeUnavailable("The local node hung up.")

    @asynccontextmanager
    async def stream(self, request: protocol.Request) -> AsyncIterator[asyncio.StreamReader]:
        """Send the request from the event loop, and yield a reader of the node's raw answer."""
        try:
            reader, writer = await asyncio.open_unix_connection(self.node_socket)
            with closing(writer):
                writer.write(msgspec.json.encode(request) + b"\n")
                yield reader
        except OSError as error:
            raise RuntimeUnavailable(f"The local node cannot be reached: {error}") from None
