"""Stands for a Kubernetes Service: each connection to its port goes to the next back end."""

import asyncio
import itertools
import threading
from contextlib import closing, contextmanager, suppress

from tests.support.waiting import free_port


class Balancer:
    """`back_ends` is a set of loopback ports. One that leaves it keeps the connections that it has."""

    def __init__(self, *back_ends):
        self.port, self.back_ends, self.turns = free_port(), set(back_ends), itertools.count()
        self.relays, self.flowing, self.loop = set(), asyncio.Event(), asyncio.new_event_loop()
        self.flowing.set()
        threading.Thread(target=self.loop.run_forever, daemon=True).start()
        self._await(self._listen())

    @contextmanager
    def refusing(self):
        """As when the server is down: connections break, and new ones are refused."""
        self._await(self._hang_up())
        try:
            yield "refusing"
        finally:
            self._await(self._listen())

    @contextmanager
    def silent(self):
        """As when the network is down: nothing is answered, and what was sent arrives afterwards."""
        self.loop.call_soon_threadsafe(self.flowing.clear)
        try:
            yield "silent"
        finally:
            self.loop.call_soon_threadsafe(self.flowing.set)

    def close(self):
        self._await(self._hang_up())
        self.loop.call_soon_threadsafe(self.loop.stop)

    def _await(self, work):
        asyncio.run_coroutine_threadsafe(work, self.loop).result()

    async def _listen(self):
        self.server = await asyncio.start_server(self._accept, "127.0.0.1", self.port, backlog=1024)

    async def _hang_up(self):
        self.server.close()
        for relay in self.relays:
            relay.cancel()
        await asyncio.gather(*self.relays, return_exceptions=True)

    def _accept(self, reader, writer):
        self.relays.add(relay := self.loop.create_task(self._relay(reader, writer)))
        relay.add_done_callback(self.relays.discard)

    async def _relay(self, reader, writer):
        """Like a Service, it tries no second back end."""
        with closing(writer), suppress(OSError):
            if ports := sorted(self.back_ends):
                port = ports[next(self.turns) % len(ports)]
                answers, requests = await asyncio.open_connection("127.0.0.1", port)
                with closing(requests):
                    await asyncio.gather(self._copy(reader, requests), self._copy(answers, writer))

    async def _copy(self, reader, writer):
        while chunk := await reader.read(2**16):
            await self.flowing.wait()
            writer.write(chunk)
            await writer.drain()
        await self.flowing.wait()
        if not writer.is_closing():
            writer.write_eof()
