"""What the gateway knows of workloads, and its calls to their kinds. These block, so they run on threads."""

import socket
from collections.abc import Collection
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

from environments.catalog.definition import PortDefinition
from environments.catalog.models import Template
from environments.controller.live_pods import live_pods
from environments.guest.client import Guest
from environments.runtime.pod import PodAddress
from environments.workloads import addresses, hosts, kinds
from environments.workloads.models import Workload
from environments.workloads.routing import IdleTimer, RouteState, Routing
from kimo.core.scheduling import controllers
from projects.models import HaltReason

ACTOR = "gateway"
# This stands for any port number, so that one route serves them all. No template can name a port so.
ANY_PORT = "*"


class HttpSettings(NamedTuple):
    """The parts of a template that the gateway needs."""

    ports: list[PortDefinition]
    quiet_paths: frozenset[str]
    reports_idleness: bool


class Tunnel(NamedTuple):
    """The way to any port of a pod, through its guest."""

    guest: Guest
    declared: tuple[tuple[int, tuple[str, int]], ...]
    """The template's ports, which need no tunnel, each with its address."""

    async def open(self, port: int) -> tuple[str, int] | socket.socket:
        """Return the address of a declared port, or else a socket that the guest relays to the port."""
        return dict(self.declared).get(port) or await self.guest.tunnel(port)


class PodEndpoint(NamedTuple):
    routed_address: PodAddress
    generation: int
    address: tuple[str, int] | Tunnel


@dataclass(frozen=True, slots=True)
class RouteTarget:
    """One port of one workload, as last read from the database."""

    kind: str
    id: str
    """The id that routes and logins use. It can outlast `row_id`, if a new row succeeds the workload."""
    row_id: str
    organization: str
    project: str
    name: str
    halt_reason: HaltReason | None
    public: bool
    people: frozenset[int] | None
    """The ids of the users that it is personal to, if it is."""
    state: RouteState
    generation: int
    reason: str
    pod: PodEndpoint | None
    last_logs: str = ""
    timer: IdleTimer | None = None
    """None for a workload that never sleeps."""
    quiet_paths: frozenset[str] = frozenset()
    reports_idleness: bool = False
    """Whether the app says when it is in use, so that its pages' background requests are not activity."""
    host_mask: bytes = b""
    has_traffic_token: bool = False

    @property
    def routing(self) -> Routing[Any]:
        return kinds.registry[self.kind].routing


def load(labels: Collection[str]) -> dict[str, RouteTarget]:
    """Return the target for each first label of a host name that has one, with one query for each kind."""
    parsed = {label: label.rpartition(addresses.PORT_SEPARATOR) for label in labels}
    generated_by = {host: hosts.find_generating_kind(host) for _, _, host in parsed.values()}
    by_host: dict[str, Workload] = {}
    for kind in kinds.registry.values():
        owner = kind if kind.routing.host_pattern else None
        if own_hosts := [host for host, generator in generated_by.items() if generator is owner]:
            by_host |= kind.routing.find(own_hosts)
    targets = {label: _build_target(by_host.get(host), port) for label, (port, _, host) in parsed.items()}
    return {label: target for label, target in targets.items() if target}


def wake(target: RouteTarget) -> bool:
    """Ask the target's kind to start it, and return whether it tried. The next `load` shows the result."""
    return target.timer is not None and target.routing.wake(target.timer, target.state, ACTOR)


def has_live_pod(target: RouteTarget) -> bool:
    """Return whether the target's pod is still at its address. This may call the runtime."""
    return target.pod is not None and live_pods.check(target.pod.routed_address)


def report_failure(target: RouteTarget) -> None:
    """Reconcile the workload now, because a request to its pod has failed."""
    controllers.registry[target.kind].reconcile(target.row_id, ACTOR)


@lru_cache(4096)
def _load_http_settings(template_id: str) -> HttpSettings:
    definition = Template.objects.get(pk=template_id).definition
    return HttpSettings(definition.http_ports, frozenset(definition.quiet_paths), bool(definition.idle_paths))


def _build_target(row: Workload | None, port_name: str) -> RouteTarget | None:
    """Return the target for a port of the workload, or None if there is no such workload or port."""
    if row is None:
        return None
    routing, http = kinds.registry[row.kind].routing, _load_http_settings(row.running_template_id)
    port = next((port for port in http.ports if port_name in ("", port.name)), None)
    if not (port or (port_name == ANY_PORT and routing.serves_any_port)):
        return None
    route, pod = routing.describe(row, port), None
    if route.state == RouteState.ACTIVE and port and row.pod_ip:
        pod = PodEndpoint(row.routed_address, row.generation, (row.pod_ip, row.pod_ports[port.name]))
    elif route.state == RouteState.ACTIVE and route.guest:
        declared = tuple((each.port, (row.pod_ip, row.pod_ports[each.name])) for each in http.ports)
        pod = PodEndpoint(row.routed_address, row.generation, Tunnel(route.guest, declared))
    return RouteTarget(
        kind=row.kind,
        id=row.route_id,
        row_id=row.pk,
        organization=row.organization_id,
        project=row.project_id,
        name=route.name,
        halt_reason=row.project.halt_reason,
        public=route.public,
        people=row.people,
        state=route.state,
        generation=row.generation,
        reason=route.reason,
        pod=pod,
        last_logs=route.last_logs,
        timer=route.timer,
        quiet_paths=http.quiet_paths,
        reports_idleness=route.reads_idle_paths and http.reports_idleness,
        host_mask=route.host_mask.encode(),
        has_traffic_token=route.has_traffic_token,
    )
