"""All that the gateway asks of the rest of Kimo. These calls block, so they run on threads."""

from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from enum import StrEnum, auto
from functools import lru_cache
from typing import Any, NamedTuple

from django.utils import timezone

from environments.catalog.definition import Port
from environments.catalog.models import Template
from environments.challenges.models import STARTED_STATES, Instance
from environments.control import addresses
from environments.control.kinds import registry
from environments.workspaces import lifecycle
from environments.workspaces.models import LIVE, Environment, environments
from kimo.core import heartbeats
from kimo.core.errors import InvalidTransition

ACTOR = "gateway"


class State(StrEnum):
    """As much of any kind's state as matters to a visitor."""

    STARTING = auto()
    ACTIVE = auto()
    UNHEALTHY = auto()
    SUSPENDED = auto()
    FAILED = auto()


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

    kind: str
    id: str
    organization: str
    project: str
    name: str
    enabled: bool
    public: bool
    state: State
    generation: int
    reason: str
    pod: Pod | None
    last_logs: str = ""
    timer: Timer | None = None
    """None for what never sleeps."""
    quiet_paths: frozenset[str] = frozenset()


def load(labels: Collection[str]) -> dict[str, Target]:
    """By the first label of their host names."""
    wanted = {label: label.rpartition(addresses.PORT_SEPARATOR) for label in labels}
    hosts = {host for _, _, host in wanted.values()}
    secret = set(filter(addresses.SECRET_HOST.fullmatch, hosts))
    by_host: dict[str, Any] = {row.host: row for row in environments().filter(LIVE, host__in=hosts - secret)}
    # Its door shuts on time, even if nothing is there to end it.
    open_now = Instance.objects.filter(state__in=STARTED_STATES, expires_at__gt=timezone.now())
    by_host |= {row.host: row for row in open_now.filter(host__in=secret).select_related("project", "seat")}
    found = {}
    for label, (port_name, _, host) in wanted.items():
        if row := by_host.get(host):
            ports, quiet_paths = _surface(row.template_id if host in secret else row.started_template_id)
            if port := next((port for port in ports if port_name in ("", port.name)), None):
                found[label] = (
                    _instance(row, port) if host in secret else _environment(row, port, quiet_paths)
                )
    return found


def wake(target: Target) -> None:
    """Get it going. Whether that worked shows in the next `load`."""
    if target.state == State.STARTING and heartbeats.is_beating(heartbeats.WATCH):
        return  # Readiness comes from the watch.
    assert target.timer
    with suppress(lifecycle.NotReady, lifecycle.Failed, InvalidTransition):
        lifecycle.ensure(environments().get(pk=target.id), target.timer.activity, actor=ACTOR)


def report_failure(target: Target) -> None:
    registry[target.kind].reconcile(target.id, ACTOR)


def retry(target: Target, actor: str) -> None:
    with suppress(InvalidTransition):  # Someone else has pressed the button.
        lifecycle.retry(environments().get(pk=target.id), actor=actor)


@lru_cache(4096)
def _surface(template_id: str) -> tuple[list[Port], frozenset[str]]:
    definition = Template.objects.get(pk=template_id).definition
    return definition.http_ports, frozenset(definition.quiet_paths)


def _environment(environment: Environment, port: Port, quiet_paths: frozenset[str]) -> Target:
    return Target(
        **_common(environment, port),
        name=environment.name,
        public=environment.public,
        state=State(environment.state),
        reason=environment.reason,
        last_logs=environment.last_logs,
        timer=Timer(environment.pk, port.activity, environment.ttl_s(port.activity)),
        quiet_paths=quiet_paths,
    )


def _instance(instance: Instance, port: Port) -> Target:
    """Its visitors are players, so they are told neither causes nor output."""
    state, reason = State.ACTIVE, ""
    if instance.restarting and instance.state != Instance.State.UNHEALTHY:
        state, reason = State.STARTING, "It is being restarted"
    elif not instance.pod_ip:
        state, reason = State.UNHEALTHY, "The challenge is not answering. Wait a moment, or restart it"
    return Target(
        **_common(instance, port), name=instance.seat.template_name, public=True, state=state, reason=reason
    )


def _common(row: Environment | Instance, port: Port) -> dict[str, Any]:
    return {
        "kind": row.kind,
        "id": row.pk,
        "organization": row.organization_id,
        "project": row.project_id,
        "enabled": row.project.enabled,
        "generation": row.generation,
        "pod": Pod(row.pk, row.generation, (row.pod_ip, row.pod_ports[port.name])) if row.pod_ip else None,
    }
