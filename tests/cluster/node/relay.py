import asyncio
import socket
import struct
from contextlib import closing, suppress


class Relay:
    """Listens on an address, and joins each connection to one that `connect` opens."""

    def __init__(self, connect):
        self.connect, self.writers = connect, set()

    async def listen(self, host, port):
        self.server = await asyncio.start_server(self._join, host, port, backlog=4096)
        return self

    def close(self):
        self.server.close()
        for writer in self.writers:
            writer.close()

    async def _join(self, reader, writer):
        self.writers.add(writer)
        with closing(writer), suppress(OSError):
            inner_reader, inner_writer = await self._connect(writer)
            with closing(inner_writer):
                inward = asyncio.create_task(copy(reader, inner_writer))
                await copy(inner_reader, writer)
                inward.cancel()
        self.writers.discard(writer)

    async def _connect(self, writer):
        try:
            return await self.connect()
        except OSError:  # It is too late to refuse the caller, so it gets a reset.
            writer.get_extra_info("socket").setsockopt(
                socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0)
            )
            raise


async def copy(reader, writer):
    try:
        while data := await reader.read(2**18):
            writer.write(data)
            await writer.drain()
        writer.write_eof()
    except OSError:
        writer.transport.abort()
