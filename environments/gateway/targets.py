"""All that the gateway asks of the rest of Kimo. These calls block, so they run on threads."""

from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from environments.catalog.definition import Port
from environments.catalog.models import Template
from environments.workspaces import addresses, lifecycle, reconciler
from environments.workspaces.models import LIVE, Environment, environments
from kimo.core import heartbeats
from kimo.core.errors import InvalidTransition

ACTOR = "gateway"
State = Environment.State


class Timer(NamedTuple):
    owner_id: str
    activity: str
    ttl_s: float


class Pod(NamedTuple):
    owner_id: str
    generation: int
    address: tuple[str, int]


@dataclass(frozen=True, slots=True)
class Target:
    """One port of one workload, as last read."""

    id: str
    organization: str
    project: str
    name: str
    enabled: bool
    public: bool
    state: str
    generation: int
    reason: str
    last_logs: str
    pod: Pod | None
    timer: Timer
    quiet_paths: frozenset[str]


def load(labels: Collection[str]) -> dict[str, Target]:
    """By the first label of their host names."""
    wanted = {label: label.rpartition(addresses.PORT_SEPARATOR) for label in labels}
    rows = environments().filter(LIVE, host__in={host for _, _, host in wanted.values()})
    by_host, found = {row.host: row for row in rows}, {}
    for label, (port_name, _, host) in wanted.items():
        if environment := by_host.get(host):
            ports, quiet_paths = _surface(environment.started_template_id)
            if port := next((port for port in ports if port_name in ("", port.name)), None):
                found[label] = _target(environment, port, quiet_paths)
    return found


def wake(target: Target) -> None:
    """Get it going. Whether that worked shows in the next `load`."""
    if target.state == State.STARTING and heartbeats.is_beating(heartbeats.WATCH):
        return  # Readiness comes from the watch.
    with suppress(lifecycle.NotReady, lifecycle.Failed, InvalidTransition):
        lifecycle.ensure(environments().get(pk=target.id), target.timer.activity, actor=ACTOR)


def report_failure(target: Target) -> None:
    reconciler.reconcile(target.id, ACTOR)


def retry(target: Target, actor: str) -> None:
    with suppress(InvalidTransition):  # Someone else has pressed the button.
        lifecycle.retry(environments().get(pk=target.id), actor=actor)


@lru_cache(4096)
def _surface(template_id: str) -> tuple[list[Port], frozenset[str]]:
    definition = Template.objects.get(pk=template_id).definition
    return definition.http_ports, frozenset(definition.quiet_paths)


def _target(environment: Environment, port: Port, quiet_paths: frozenset[str]) -> Target:
    pod = None
    if environment.pod_ip:
        pod = Pod(
            environment.pk, environment.generation, (environment.pod_ip, environment.pod_ports[port.name])
        )
    return Target(
        id=environment.pk,
        organization=environment.organization_id,
        project=environment.project_id,
        name=environment.name,
        enabled=environment.project.enabled,
        public=environment.public,
        state=environment.state,
        generation=environment.generation,
        reason=environment.reason,
        last_logs=environment.last_logs,
        pod=pod,
        timer=Timer(environment.pk, port.activity, environment.ttl_s(port.activity)),
        quiet_paths=quiet_paths,
    )
