"""The listening socket, and the rounds that keep every connection within its limits and its rights."""

import asyncio
import logging
import time

from django.conf import settings

from environments.gateway import access_log, limits
from environments.gateway.activity import Activity
from environments.gateway.client import Client
from environments.gateway.dispatch import Dispatcher
from environments.gateway.exchange import Exchange
from environments.workloads.routing import RouteState
from kimo.core.errors import KimoError, Unavailable
from kimo.core.scheduling import notifications

ROUND_S = 0.2


class Gateway:
    def __init__(self) -> None:
        self.now = time.monotonic()
        """As of the last round, which is exact enough and costs a request nothing."""
        self.scheme = settings.PUBLIC_URL.scheme.encode()
        self.logs_requests = access_log.log.isEnabledFor(logging.INFO)
        self.is_stopping = False
        self.clients: set[Client] = set()
        self.activity = Activity(self._hear)
        self.dispatcher = Dispatcher(self)

    async def serve(self, host: str, port: int, stopping: asyncio.Event, delay_s: int, grace_s: int) -> None:
        server = await asyncio.get_running_loop().create_server(
            lambda: Client(self), host, port, backlog=4096
        )
        caches = (self.dispatcher.routes, self.dispatcher.credentials)
        async with asyncio.TaskGroup() as group:
            chores = [
                self._make_rounds(),
                self.activity.run(),
                notifications.listen(self._hear),
                *(c.run() for c in caches),
            ]
            tasks = [group.create_task(chore) for chore in chores]
            await stopping.wait()
            self._stop_keeping_alive()
            await asyncio.sleep(delay_s)
            server.close()
            await self._drain(grace_s)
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
        has_pod = target.state in (RouteState.ACTIVE, RouteState.UNHEALTHY)
        if upstream and sent_to and not (has_pod and target.generation == sent_to.generation):
            # A pod on a dead node never closes its connections.
            exchange.superseded_at = exchange.superseded_at or self.now
            if self.now - exchange.superseded_at > limits.DRAIN_S:
                exchange.superseded_at = None
                upstream.discard()
                exchange.upstream_lost(reused=False)

    def _stop_keeping_alive(self) -> None:
        """Told so in an answer, a client cannot send its next request just as the connection closes."""
        self.is_stopping = True
        for client in self.clients:
            if client.exchanges and not client.exchanges[-1].answering:
                client.exchanges[-1].keep_alive = False

    async def _drain(self, grace_s: float) -> None:
        """Let answers finish, for a while. Streams are closed, so their clients can come back elsewhere."""
        deadline = time.monotonic() + grace_s
        while any(client.is_busy for client in self.clients) and time.monotonic() < deadline:
            for client in list(self.clients):
                if not (client.is_busy or client.closing):
                    client.close()
                elif client.exchanges and ((first := client.exchanges[0]).frames or first.event_stream):
                    first.cut()
            await asyncio.sleep(0.05)
        for client in list(self.clients):
            if client.exchanges and client.exchanges[0].attempts:
                client.refuse(limits.NoAnswer("The gateway had to stop before the answer came."))
            elif client.exchanges:
                client.refuse(Unavailable("The gateway is stopping, and has not passed this request on."))
            client.transport.close()
        await asyncio.sleep(0.05)
