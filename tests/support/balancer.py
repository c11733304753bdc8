"""A stand-in for a Kubernetes Service, which sends each connection to the next back end."""

import asyncio
import itertools
import threading
from contextlib import closing, contextmanager, suppress

from tests.support.waiting import free_port


class Balancer:
    """Balances over `back_ends`, a set of loopback ports. A removed port keeps its open connections."""

    def __init__(self, *back_ends):
        self.port, self.back_ends, self.connection_numbers = free_port(), set(back_ends), itertools.count()
        self.relays, self.flowing, self.loop = set(), asyncio.Event(), asyncio.new_event_loop()
        self.flowing.set()
        threading.Thread(target=self.loop.run_forever, daemon=True).start()
        self._await(self._listen())

    @contextmanager
    def refusing(self):
        """Simulate a server that is down: open connections break, and new ones are refused."""
        self._await(self._disconnect_all())
        try:
            yield "refusing"
        finally:
            self._await(self._listen())

    @contextmanager
    def silent(self):
        """Simulate a network outage: nothing is answered, and what was sent arrives afterwards."""
        self.loop.call_soon_threadsafe(self.flowing.clear)
        try:
            yield "silent"
        finally:
            self.loop.call_soon_threadsafe(self.flowing.set)

    def close(self):
        self._await(self._disconnect_all())
        self.loop.call_soon_threadsafe(self.loop.stop)

    def _await(self, work):
        asyncio.run_coroutine_threadsafe(work, self.loop).result()

    async def _listen(self):
        self.server = await asyncio.start_server(self._accept, "127.0.0.1", self.port, backlog=1024)

    async def _disconnect_all(self):
        self.server.close()
        for relay in self.relays:
            relay.cancel()
        await asyncio.gather(*self.relays, return_exceptions=True)

    def _accept(self, reader, writer):
        self.relays.add(relay := self.loop.create_task(self._relay(reader, writer)))
        relay.add_done_callback(self.relays.discard)

    async def _relay(self, reader, writer):
        """Relay a connection to the next back end. Like a Service, do not retry with another."""
        with closing(writer), suppress(OSError):
            if ports := sorted(self.back_ends):
                port = ports[next(self.connection_numbers) % len(ports)]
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
