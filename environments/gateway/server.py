"""The listening socket, and the rounds that keep every connection within its limits and its rights."""

import asyncio
import logging
import time

from django.conf import settings

from environments.gateway import journal, limits
from environments.gateway.activity import Activity
from environments.gateway.client import Client
from environments.gateway.dispatch import Dispatcher
from environments.gateway.exchange import Exchange
from environments.gateway.targets import State
from kimo.core import bus
from kimo.core.errors import KimoError

ROUND_S = 0.2
STOP_S = 5


class Gateway:
    def __init__(self) -> None:
        self.now = time.monotonic()
        """As of the last round, which is exact enough and costs a request nothing."""
        self.scheme = settings.PUBLIC_URL.scheme.encode()
        self.logs_requests = journal.log.isEnabledFor(logging.INFO)
        self.clients: set[Client] = set()
        self.activity = Activity(self._hear)
        self.dispatcher = Dispatcher(self)

    async def serve(self, host: str, port: int, stopping: asyncio.Event) -> None:
        server = await asyncio.get_running_loop().create_server(
            lambda: Client(self), host, port, backlog=4096
        )
        caches = (self.dispatcher.routes, self.dispatcher.credentials)
        async with asyncio.TaskGroup() as group:
            chores = [
                self._make_rounds(),
                self.activity.run(),
                bus.listen(self._hear),
                *(c.run() for c in caches),
            ]
            tasks = [group.create_task(chore) for chore in chores]
            await stopping.wait()
            server.close()
            await self._drain()
            for task in tasks:
                task.cancel()

    def _hear(self, subject: str) -> None:
        self.dispatcher.routes.hear(subject)
        self.dispatcher.credentials.hear(subject)

    async def _make_rounds(self) -> None:
        while True:
            await asyncio.sleep(ROUND_S)
            self.now = time.monotonic()
            self.dispatcher.pools.close_stale(self.now)
            for client in list(self.clients):
                if client.exchanges:
                    self._review(client.exchanges[0])
                client.enforce_deadlines(self.now)

    def _review(self, exchange: Exchange) -> None:
        if not exchange.admission:
            return
        try:
            target = exchange.admission.check()
        except KimoError as refusal:
            exchange.client.refuse(refusal)
            return
        if exchange.timer and target.timer:
            exchange.timer = target.timer
            if not exchange.answering:  # From then on only data counts.
                self.activity.pending.add(target.timer)
        sent_to, upstream = exchange.sent_to, exchange.upstream
        has_pod = target.state in (State.ACTIVE, State.UNHEALTHY)
        if upstream and sent_to and not (has_pod and target.generation == sent_to.generation):
            # A pod on a dead node never closes its connections.
            exchange.superseded_at = exchange.superseded_at or self.now
            if self.now - exchange.superseded_at > limits.DRAIN_S:
                exchange.superseded_at = None
                upstream.discard()
                exchange.upstream_lost(reused=False)

    async def _drain(self) -> None:
        """Let answers finish, for a while. Streams are closed, so their clients can come back elsewhere."""
        deadline = time.monotonic() + STOP_S
        while any(client.exchanges for client in self.clients) and time.monotonic() < deadline:
            for exchange in [client.exchanges[0] for client in self.clients if client.exchanges]:
                exchange.keep_alive = False
                if exchange.frames or exchange.event_stream:
                    exchange.cut()
            await asyncio.sleep(0.05)
        for client in list(self.clients):
            client.transport.close()
        await asyncio.sleep(0.05)
