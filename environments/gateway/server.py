"""The listening socket, the tick that enforces timeouts and access on open connections, and the shutdown."""

import asyncio
import time

from environments.controller.live_pods import live_pods
from environments.gateway import limits
from environments.gateway.client import ClientConnection
from environments.gateway.dispatch import Dispatcher
from environments.gateway.state import GatewayState
from environments.workloads.routing import RouteState
from kimo.core.errors import KimoError, Unavailable
from kimo.core.scheduling import notifications

TICK_S = 0.2


class Gateway:
    def __init__(self) -> None:
        self.state = GatewayState()
        self.dispatcher = Dispatcher(self.state)
        self.clients: set[ClientConnection] = set()

    async def serve(self, host: str, port: int, stopping: asyncio.Event, delay_s: int, grace_s: int) -> None:
        """Accept connections until `delay_s` after `stopping` is set, then drain them for up to `grace_s`."""
        live_pods.start()
        state, dispatcher, clients = self.state, self.dispatcher, self.clients
        server = await asyncio.get_running_loop().create_server(
            lambda: ClientConnection(state, dispatcher, clients), host, port, backlog=4096
        )
        async with asyncio.TaskGroup() as group:
            tasks = [
                group.create_task(self._run_ticks()),
                group.create_task(state.activity.run(dispatcher.invalidate)),
                group.create_task(notifications.listen(dispatcher.invalidate)),
                group.create_task(dispatcher.routes.run()),
                group.create_task(dispatcher.credentials.run()),
            ]
            await stopping.wait()
            self._disable_keep_alive()
            await asyncio.sleep(delay_s)
            server.close()
            await self._drain(grace_s)
            for task in tasks:
                task.cancel()

    async def _run_ticks(self) -> None:
        """Advance the shared clock and check every connection each TICK_S, until cancelled."""
        while True:
            await asyncio.sleep(TICK_S)
            now = self.state.now = time.monotonic()
            self.dispatcher.pool.close_expired(now)
            for client in list(self.clients):
                self._recheck_route(client, now)
                client.enforce_timeouts(now)

    def _recheck_route(self, client: ClientConnection, now: float) -> None:
        """Apply the latest route to the client's current exchange with a workload, if it has one.

        This closes the connection if access has lapsed, counts a wait for the response as activity, and
        aborts the upstream once a replaced pod has had its time to finish.
        """
        exchange = client.exchanges[0] if client.exchanges else None
        if not (exchange and exchange.admission):
            return
        try:
            target = exchange.admission.check()
        except KimoError as error:
            client.close_with_error(error)
            return
        if exchange.timer and target.timer:
            exchange.timer = target.timer
            if not exchange.response_started:  # After that, only data counts as activity.
                self.state.activity.pending.add(target.timer)
        forwarded_to, upstream = exchange.forwarded_to, exchange.upstream
        has_pod = target.state in (RouteState.ACTIVE, RouteState.UNHEALTHY)
        if upstream and forwarded_to and not (has_pod and target.generation == forwarded_to.generation):
            # A pod on a dead node never closes its connections.
            exchange.superseded_at = exchange.superseded_at or now
            if now - exchange.superseded_at > limits.DRAIN_TIMEOUT_S:
                exchange.superseded_at = None
                upstream.abort()
                client.handle_lost_upstream(exchange, reused=False)

    def _disable_keep_alive(self) -> None:
        """Have responses say `Connection: close`, so no client sends a request as its connection closes."""
        self.state.is_stopping = True
        for client in self.clients:
            if client.exchanges and not client.exchanges[-1].response_started:
                client.exchanges[-1].keep_alive = False

    async def _drain(self, grace_s: float) -> None:
        """Close every connection: streams at once, so that they reconnect elsewhere, and others when idle.

        A request that is unanswered after `grace_s` gets 504 if it was forwarded, and 503 if not.
        """
        deadline = time.monotonic() + grace_s
        while any(client.is_busy for client in self.clients) and time.monotonic() < deadline:
            for client in list(self.clients):
                exchange = client.exchanges[0] if client.exchanges else None
                if not (client.is_busy or client.closing):
                    client.close()
                elif exchange and (exchange.upstream_frames or exchange.event_stream):
                    exchange.interrupt_response()
            await asyncio.sleep(0.05)
        for client in list(self.clients):
            if client.exchanges and client.exchanges[0].attempts:
                client.close_with_error(limits.GatewayTimeout("The gateway stopped before the app answered."))
            elif client.exchanges:
                client.close_with_error(Unavailable("The gateway stopped without forwarding this request."))
            client.transport.close()
        await asyncio.sleep(0.05)
