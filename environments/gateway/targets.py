"""All that the gateway asks of the rest of Kimo. These calls block, so they run on threads."""

import socket
from collections.abc import Collection
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

from environments.catalog.definition import Port
from environments.catalog.models import Template
from environments.guest.client import Guest
from environments.workloads import addresses, hosts, kinds
from environments.workloads.models import Workload
from environments.workloads.routing import IdleTimer, RouteState, Routing
from kimo.core.scheduling import controllers
from projects.models import Halt

ACTOR = "gateway"
# In the place of a port's name, where no template can put it. One route serves all numbers.
ANY_PORT = "*"


class Surface(NamedTuple):
    """What a template says about requests."""

    ports: list[Port]
    quiet_paths: frozenset[str]
    reports_idleness: bool


class Tunnel(NamedTuple):
    guest: Guest
    declared: tuple[tuple[int, tuple[str, int]], ...]
    """The template's ports, which need no tunnel, each with its address."""

    async def reach(self, port: int) -> tuple[str, int] | socket.socket:
        return dict(self.declared).get(port) or await self.guest.tunnel(port)


class Pod(NamedTuple):
    owner_id: str
    generation: int
    address: tuple[str, int] | Tunnel


@dataclass(frozen=True, slots=True)
class Target:
    """One port of one workload, as last read."""

    kind: str
    id: str
    """That of the workload, or for a named session, of the first in its line."""
    id_of_row: str
    organization: str
    project: str
    name: str
    halt: Halt | None
    public: bool
    state: RouteState
    generation: int
    reason: str
    pod: Pod | None
    last_logs: str = ""
    timer: IdleTimer | None = None
    """None for what never sleeps."""
    quiet_paths: frozenset[str] = frozenset()
    reports_idleness: bool = False
    """Whether the app says when it is in use, so that what its pages ask for by themselves does not count."""

    @property
    def routing(self) -> Routing[Any]:
        return kinds.registry[self.kind].routing


def load(labels: Collection[str]) -> dict[str, Target]:
    """Return the target for each first label of a host name that has one, with one query for each kind."""
    wanted = {label: label.rpartition(addresses.PORT_SEPARATOR) for label in labels}
    generated_by = {host: hosts.generating_kind(host) for _, _, host in wanted.values()}
    by_host: dict[str, Workload] = {}
    for kind in kinds.registry.values():
        owner = kind if kind.routing.host_pattern else None
        if theirs := [host for host, generator in generated_by.items() if generator is owner]:
            by_host |= kind.routing.find(theirs)
    targets = ((label, _target(by_host.get(host), port)) for label, (port, _, host) in wanted.items())
    return {label: target for label, target in targets if target}


def wake(target: Target) -> bool:
    """Ask the target's kind to start it. Returns whether it tried: the next `load` shows what came of that."""
    return target.timer is not None and target.routing.wake(target.timer, target.state, ACTOR)


def report_failure(target: Target) -> None:
    """Reconcile the workload now, because a request to its pod has failed."""
    controllers.registry[target.kind].reconcile(target.id_of_row, ACTOR)


@lru_cache(4096)
def _surface(template_id: str) -> Surface:
    definition = Template.objects.get(pk=template_id).definition
    return Surface(definition.http_ports, frozenset(definition.quiet_paths), bool(definition.idle_paths))


def _target(row: Workload | None, port_name: str) -> Target | None:
    """Return the target for a port of the workload, or None if there is no such workload or port."""
    if row is None:
        return None
    routing, surface = kinds.registry[row.kind].routing, _surface(row.running_template_id)
    port = next((port for port in surface.ports if port_name in ("", port.name)), None)
    if not (port or (port_name == ANY_PORT and routing.serves_any_port)):
        return None
    route, pod = routing.describe(row, port), None
    if route.state == RouteState.ACTIVE and port and row.pod_ip:
        pod = Pod(row.pk, row.generation, (row.pod_ip, row.pod_ports[port.name]))
    elif route.state == RouteState.ACTIVE and route.guest:
        declared = tuple((each.port, (row.pod_ip, row.pod_ports[each.name])) for each in surface.ports)
        pod = Pod(row.pk, row.generation, Tunnel(route.guest, declared))
    return Target(
        kind=row.kind,
        id=row.route_id,
        id_of_row=row.pk,
        organization=row.organization_id,
        project=row.project_id,
        name=route.name,
        halt=row.project.halt,
        public=route.public,
        state=route.state,
        generation=row.generation,
        reason=route.reason,
        pod=pod,
        last_logs=route.last_logs,
        timer=route.timer,
        quiet_paths=surface.quiet_paths,
        reports_idleness=route.reads_idle_paths and surface.reports_idleness,
    )
