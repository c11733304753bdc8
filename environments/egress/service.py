"""The `egress` process, which is the egress filter of all pods on Kubernetes.

It knows a pod by the source address of its packets, and takes the pod's egress from a watch of the pods.
"""

import asyncio
import math
import threading
import time
from collections.abc import Coroutine
from contextlib import AsyncExitStack, closing, suppress
from datetime import UTC, datetime, timedelta
from functools import partial
from typing import Any

from django.conf import settings

from environments.controller.watcher import keep_running
from environments.egress import recording
from environments.runtime import current
from environments.runtime.egress import DNS_PORT, HTTP_PORT, TLS_PORT
from environments.runtime.egress_filter.policy import FilterPolicy
from environments.runtime.egress_filter.server import EgressFilter
from environments.runtime.egress_filter.upstream import Outside, own_addresses
from environments.runtime.kubernetes.pod_egress import FilterAddress
from environments.runtime.pod import Pod
from environments.runtime.workloads import NeedsOperator, PodEvent
from kimo.core.db.connections import connection_scope
from kimo.core.observability import liveness

# With no news of the pods for this long, an address may have become another pod's, so all are refused.
MAX_SILENCE_S = 120
STORE_EVERY_S = 1


class PodsByAddress:
    """Gives the filter the policy of the pod that has each address."""

    def __init__(self, egress_filter: EgressFilter) -> None:
        self._filter, self._pods, self._heard_at = egress_filter, dict[str, Pod](), -math.inf
        self._closed = (*settings.KUBERNETES["cluster_networks"], *own_addresses())

    @property
    def has_listed(self) -> bool:
        return self._heard_at > -math.inf

    def apply(self, event: PodEvent) -> None:
        self._heard_at = time.monotonic()
        if event.is_resync:
            uids = {pod.uid for pod in event.pods}
            for ip in [ip for ip, pod in self._pods.items() if pod.uid not in uids]:
                self._forget(ip)
        for pod in event.pods:
            self._update(pod)

    def expire(self) -> None:
        """Forget the pods whose grace period is over, or all of them if the watch has long been silent."""
        now, is_stale = datetime.now(UTC), time.monotonic() - self._heard_at > MAX_SILENCE_S
        for ip, pod in list(self._pods.items()):
            since = pod.terminating_since
            if is_stale or (since and now > since + timedelta(seconds=pod.grace_s)):
                self._forget(ip)

    def _update(self, pod: Pod) -> None:
        """Record a pod's status. A pod that is on its way out never takes an address from another."""
        known = self._pods.get(pod.ip)
        if known and known.uid == pod.uid:
            if pod.ended:
                self._forget(pod.ip)
            if pod.ended or known.terminating_since:
                return
        elif not pod.ip or pod.ended_or_terminating:
            return
        self._pods[pod.ip] = pod
        allowed, private_names = pod.egress or False, settings.EGRESS_PRIVATE_NAMES
        self._filter.set_policy(pod.ip, FilterPolicy(pod.ref.owner.id, allowed, private_names, self._closed))

    def _forget(self, ip: str) -> None:
        del self._pods[ip]
        self._filter.set_policy(ip, None)


class EgressService(asyncio.DatagramProtocol):
    def __init__(self, outside: Outside) -> None:
        self.filter = EgressFilter(outside)
        self._pods, self._tasks = PodsByAddress(self.filter), set[asyncio.Task[None]]()
        self._address, self._stopped = "", threading.Event()

    async def serve(self, host: str, stopping: asyncio.Event, delay_s: float, grace_s: float) -> None:
        """Serve at `host` until `delay_s` after `stopping`. Open connections then have `grace_s` to end."""
        loop = asyncio.get_running_loop()
        address = FilterAddress(settings.KUBERNETES["egress_address"])
        while not (self._address or stopping.is_set()):
            with suppress(NeedsOperator):  # Its Service is created at the same time as it is.
                self._address = await asyncio.to_thread(address.get)
            await asyncio.sleep(0 if self._address else 1)

        def watch_pods() -> None:
            with connection_scope():
                runtime = current.workloads()
            with closing(runtime.watch(probes_readiness=False)) as events:
                for event in events:
                    if self._stopped.is_set():
                        return
                    loop.call_soon_threadsafe(self._pods.apply, event)

        def store_refusals() -> None:
            while not self._stopped.wait(STORE_EVERY_S):
                if self.filter.refusals:
                    recording.store(self.filter.refusals)

        async with AsyncExitStack() as running:
            running.callback(self._stopped.set)
            self._datagrams, _ = await loop.create_datagram_endpoint(lambda: self, (host, DNS_PORT))
            running.callback(self._datagrams.close)
            servers = []
            for port in (DNS_PORT, HTTP_PORT, TLS_PORT):
                servers.append(
                    await asyncio.start_server(partial(self._accept, port), host, port, backlog=1024)
                )
                running.callback(servers[-1].close)
            for work in (watch_pods, store_refusals):
                threading.Thread(target=keep_running, args=[work, self._stopped], daemon=True).start()
            running.callback(asyncio.create_task(self._keep_time()).cancel)
            await stopping.wait()
            await asyncio.sleep(delay_s)
            for server in servers:
                server.close()
            deadline = loop.time() + grace_s
            while not self.filter.is_idle and loop.time() < deadline:
                await asyncio.sleep(0.1)

    def datagram_received(self, data: bytes, sender: tuple[str | Any, int]) -> None:
        async def answer() -> None:
            if response := await self.filter.answer(sender[0], data, self._address):
                self._datagrams.sendto(response, sender)

        self._spawn(answer())

    def _accept(self, port: int, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        source, *_ = writer.get_extra_info("peername") or [""]
        self._spawn(self.filter.serve(source, port, (reader, writer), self._address))

    def _spawn(self, work: Coroutine[Any, Any, None]) -> None:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def _keep_time(self) -> None:
        """Each second, forget expired pods, and mark the process alive once it has listed the pods."""
        while True:
            self._pods.expire()
            if self._pods.has_listed:
                liveness.mark_alive()
            await asyncio.sleep(1)
