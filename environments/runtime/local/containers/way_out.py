"""Carries out a local pod's egress, with its router's rules, pasta and the egress filter."""

import asyncio
from collections.abc import Callable
from contextlib import AsyncExitStack
from pathlib import Path

from environments.runtime import egress
from environments.runtime.egress import Egress
from environments.runtime.egress_filter.policy import FilterPolicy
from environments.runtime.egress_filter.refusals import Refusal
from environments.runtime.egress_filter.upstream import own_addresses
from environments.runtime.local.containers import routing
from environments.runtime.local.containers.accounts import Account
from environments.runtime.local.containers.filter_process import FilterProcess
from environments.runtime.local.containers.helper.netlink import ALLOW
from environments.runtime.local.containers.indexes import PackageIndexes
from environments.runtime.local.containers.network import PodNetwork
from environments.runtime.local.containers.resources import SharedResources
from environments.runtime.local.containers.routing import Endpoint, RoutingRule
from environments.runtime.spec import PodSpec


class WayOut(AsyncExitStack):
    """One pod's egress. pasta and the filter are started when it first needs them."""

    def __init__(self, shared: SharedResources, spec: PodSpec) -> None:
        super().__init__()
        self._shared, self._spec, self._allowed = shared, spec, spec.egress
        self.indexes, self.endpoints = PackageIndexes(), list[Endpoint]()
        self._lock = asyncio.Lock()
        self._network: PodNetwork | None = None
        self._filter: FilterProcess | None = None
        self._pasta: asyncio.Task[str] | None = None

    async def start_network(
        self,
        network: PodNetwork,
        hostname: str,
        account: Account,
        filter_path: Path,
        report: Callable[[list[Refusal]], None],
    ) -> None:
        """Start the pod's network, with a router if it has egress or may get some. Raises OSError."""
        async with self._lock:
            spec = self._spec
            own, limit = egress.parse(spec.egress), egress.parse(spec.egress_limit)
            if own.has_dns or limit.has_dns:
                self.indexes, self.endpoints = await self._shared.endpoints_for(spec)
            if own.names or limit.has_dns:
                self._filter = await self.enter_async_context(FilterProcess(filter_path, report))
            self._update_filter()
            rules = self._build_rules() if spec.egress or spec.egress_limit else []
            sockets = self._filter.sockets if self._filter else None
            await network.start(hostname, self._shared.ids, account, rules, sockets)
            self._network = network
            self._start_pasta(network, rules)  # It starts while the first container is being set up.

    async def find_problem(self) -> str:
        """Wait until the way out is ready, and return why it does not work, or ""."""
        if self._pasta:
            return await asyncio.shield(self._pasta)
        return self._network.router_problem if self._network else ""

    async def change(self, allowed: Egress) -> None:
        """Replace what the pod may reach, and cut the connections that this forbids. Raises OSError."""
        async with self._lock:
            self._allowed = allowed
            if self._network and (self._spec.egress or self._spec.egress_limit):
                self._update_filter()
                await self._network.replace_rules(rules := self._build_rules())
                self._start_pasta(self._network, rules)
                if self._filter and self._filter.has_started:
                    await self._filter.wait_until_in_force()
                await self.find_problem()

    async def close(self) -> None:
        """Wait for any change and for pasta's start, so that neither outlasts the network. Then clean up."""
        async with self._lock:
            self._network = None
            await self.aclose()

    def _start_pasta(self, network: PodNetwork, rules: list[RoutingRule]) -> None:
        if not self._pasta and any(rule.action == ALLOW for rule in rules):
            self._pasta = asyncio.create_task(network.start_egress())
            self.push_async_callback(asyncio.wait, [self._pasta])

    def _update_filter(self) -> None:
        """Give the filter the pod's policy, unless the pod has never had a host name."""
        if self._filter and (self._filter.has_started or egress.parse(self._allowed).names):
            hosts = tuple(each.host for each in self._usable_indexes() if each.can_be_filtered)
            spec, closed = self._spec, (*routing.ALWAYS_BLOCKED, *own_addresses())
            policy = FilterPolicy(spec.ref.owner.id, self._allowed, spec.private_names, closed, hosts)
            self._filter.set_policy(policy)

    def _usable_indexes(self) -> list[Endpoint]:
        """Return the endpoints whose own names the pod's egress lists, or those of what they mirror."""
        names = egress.parse(self._allowed).names
        mirrors = {(host, port) for host, port, name in self.indexes.mirrors if egress.matches(name, names)}
        return [
            each
            for each in self.endpoints
            if egress.matches(each.host, names) or (each.host, each.port) in mirrors
        ]

    def _build_rules(self) -> list[RoutingRule]:
        """Return the router's rules. Unless the pod is open, the filter gets the indexes that it can."""
        own = egress.parse(self._allowed)
        if own.is_open:
            opened, filtered = self.endpoints, []
        else:
            opened = [each for each in self._usable_indexes() if not each.can_be_filtered]
            pinned = [each for each in self.endpoints if each.can_be_filtered and each.is_pinned]
            filtered = [each for each in pinned if own.names and not own.reaches(each.address)]
        opened = [each for each in opened if not egress.is_within(each.address, own.excluded)]
        return routing.build_rules(self._allowed, self._spec.extra_egress, opened, filtered)
