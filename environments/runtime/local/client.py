"""The client for the local node's Unix socket."""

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


class NodeClient:
    def __init__(self, node_socket: Path) -> None:
        self.node_socket = node_socket

    def call(self, request: protocol.NodeRequest, response_type: Any, timeout_s: float = TIMEOUT_S) -> Any:
        """Send the request, and return its decoded response. Raises RuntimeUnavailable."""
        with closing(self.iter_responses(request, response_type, timeout_s)) as responses:
            return next(responses)

    def iter_responses(
        self, request: protocol.NodeRequest, response_type: Any, timeout_s: float = TIMEOUT_S
    ) -> Generator[Any, None, None]:
        """Send the request, and yield each decoded response. Raises RuntimeUnavailable when they end."""
        try:
            with socket.socket(socket.AF_UNIX) as connection, connection.makefile("rb") as lines:
                connection.settimeout(timeout_s)
                connection.connect(str(self.node_socket))
                connection.sendall(msgspec.json.encode(request) + b"\n")
                for line in lines:
                    yield msgspec.json.decode(line, type=response_type)
        except (OSError, msgspec.DecodeError) as error:
            raise RuntimeUnavailable(f"The local node cannot be reached: {error}") from None
        raise RuntimeUnavailable("The local node closed the connection.")

    @asynccontextmanager
    async def open_stream(self, request: protocol.NodeRequest) -> AsyncIterator[asyncio.StreamReader]:
        """Send the request from the event loop, and yield a reader of the node's raw response."""
        try:
            reader, writer = await asyncio.open_unix_connection(self.node_socket)
            with closing(writer):
                writer.write(msgspec.json.encode(request) + b"\n")
                yield reader
        except OSError as error:
            raise RuntimeUnavailable(f"The local node cannot be reached: {error}") from None
