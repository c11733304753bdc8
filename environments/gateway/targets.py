"""All that the gateway asks of the rest of Kimo. These calls block, so they run on threads."""

import socket
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from enum import StrEnum, auto
from functools import lru_cache
from typing import Any, NamedTuple

from django.db.models import Q
from django.utils import timezone

from environments.catalog.definition import Port
from environments.catalog.models import Template
from environments.controller.kinds import registry
from environments.guest.client import Guest
from environments.kinds.challenges.models import STARTED_STATES, Instance
from environments.kinds.sandboxes import clock, restarts
from environments.kinds.sandboxes import lifecycle as sandboxes
from environments.kinds.sandboxes.models import Reason, Session, sessions
from environments.kinds.workspaces import lifecycle, timers
from environments.kinds.workspaces.models import LIVE, Environment, environments
from environments.workloads import addresses
from kimo.core.errors import InvalidTransition, NotReady, TryAgainSoon
from kimo.core.observability import heartbeats
from projects.models import Halt

ACTOR = "gateway"
SESSION_ACTIVITY = "session"
# In the place of a port's name, where no template can put it. One route serves all numbers.
ANY_PORT = "*"
# So that traffic does not start one failing session after another.
WAKES_AFTER_FAILURE = timedelta(seconds=30)


class State(StrEnum):
    """As much of any kind's state as matters to a visitor."""

    STARTING = auto()
    ACTIVE = auto()
    UNHEALTHY = auto()
    SUSPENDED = auto()
    PAUSED = auto()
    FAILED = auto()


class Timer(NamedTuple):
    owner_id: str
    activity: str
    ttl_s: float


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
    state: State
    generation: int
    reason: str
    pod: Pod | None
    last_logs: str = ""
    timer: Timer | None = None
    """None for what never sleeps."""
    quiet_paths: frozenset[str] = frozenset()
    reports_idleness: bool = False
    """Whether the app says when it is in use, so that what its pages ask for by themselves does not count."""


def load(labels: Collection[str]) -> dict[str, Target]:
    """By the first label of their host names."""
    wanted = {label: label.rpartition(addresses.PORT_SEPARATOR) for label in labels}
    hosts = {host for _, _, host in wanted.values()}
    secret, ids = (
        set(filter(form.fullmatch, hosts)) for form in (addresses.SECRET_HOST, addresses.SESSION_HOST)
    )
    by_host: dict[str, Any] = {}
    if named := hosts - secret - ids:
        live = Environment.objects.select_related("project").filter(LIVE, host__in=named)
        by_host |= {row.host: row for row in live}
    if secret:
        # Its door shuts on time, even if nothing is there to end it.
        open_now = Instance.objects.filter(state__in=STARTED_STATES, expires_at__gt=timezone.now())
        chosen = open_now.filter(host__in=secret).select_related("project", "seat")
        by_host |= {row.host: row for row in chosen}
    if ids:
        by_host |= _sessions_at(ids)
    found = {}
    for label, (port_name, _, host) in wanted.items():
        if row := by_host.get(host):
            surface = _surface(getattr(row, "started_template_id", row.template_id))
            if port_name == ANY_PORT and row.kind == Session.kind:
                found[label] = _session(row, None, surface)
            elif port := next((port for port in surface.ports if port_name in ("", port.name)), None):
                found[label] = VIEWS[row.kind](row, port, surface)
    return found


def _sessions_at(hosts: Collection[str]) -> dict[str, Session]:
    """Return the session at each host. The address of a named line leads to its newest, even if it sleeps."""
    rows = Session.objects.select_related("project").filter(
        Q(pk__in=hosts) | Q(line_id__in=hosts, has_name=True)
    )
    now = timezone.now()
    found: dict[str, Session] = {}
    for row in rows:
        is_open = row.takes_runs and not (row.expires_at and row.expires_at <= now)
        found |= {row.pk: row} if is_open else {}
        if row.has_name and (row.takes_runs or restarts.has_kept_files(row)):
            found[row.line_id] = row
    return found


def wake(target: Target) -> bool:
    """Get it going. Returns whether it has tried. Whether that worked shows in the next `load`."""
    if target.kind == Session.kind and target.state == State.SUSPENDED:
        with suppress(TryAgainSoon, InvalidTransition):
            sandboxes.wake(sessions().get(pk=target.id_of_row), actor=ACTOR)
        return True
    if target.kind != Environment.kind:
        return False
    if target.state == State.STARTING and heartbeats.is_beating(heartbeats.WATCH):
        return False  # Readiness comes from the watch.
    assert target.timer
    with suppress(NotReady, lifecycle.Failed, InvalidTransition):
        lifecycle.ensure(environments().get(pk=target.id), target.timer.activity, actor=ACTOR)
    return True


def record_activity(batch: Collection[Timer]) -> set[str]:
    """Returns the workloads that this may have come too late for."""
    clock.record_activity(
        [(each.owner_id, each.ttl_s) for each in batch if each.activity == SESSION_ACTIVITY]
    )
    return timers.record_activity([each for each in batch if each.activity != SESSION_ACTIVITY])


def report_failure(target: Target) -> None:
    registry[target.kind].reconcile(target.id_of_row, ACTOR)


def retry(target: Target, actor: str) -> None:
    with suppress(InvalidTransition):  # Someone else has pressed the button.
        lifecycle.retry(environments().get(pk=target.id), actor=actor)


@lru_cache(4096)
def _surface(template_id: str) -> Surface:
    definition = Template.objects.get(pk=template_id).definition
    return Surface(definition.http_ports, frozenset(definition.quiet_paths), bool(definition.idle_paths))


def _environment(environment: Environment, port: Port, surface: Surface) -> Target:
    return Target(
        **_common(environment, port),
        name=environment.name,
        public=environment.public,
        state=State(environment.state),
        reason=environment.reason,
        last_logs=environment.last_logs,
        timer=Timer(environment.pk, port.activity, environment.ttl_s(port.activity)),
        quiet_paths=surface.quiet_paths,
        reports_idleness=surface.reports_idleness,
    )


def _instance(instance: Instance, port: Port, surface: Surface) -> Target:
    """Its visitors are players, so they are told neither causes nor output."""
    state, reason = State.ACTIVE, ""
    if instance.restarting and instance.state != Instance.State.UNHEALTHY:
        state, reason = State.STARTING, "It is being restarted"
    elif not instance.pod_ip:
        state, reason = State.UNHEALTHY, "The challenge is not answering. Wait a moment, or restart it"
    return Target(
        **_common(instance, port), name=instance.seat.template_name, public=True, state=state, reason=reason
    )


def _session(session: Session, port: Port | None, surface: Surface) -> Target:
    state, reason, common = State.ACTIVE, "", _common(session, port)
    now = timezone.now()
    if (
        session.state == Session.State.FAILED
        and not (session.state_reason == Reason.HOST_FAILURE and session.started_at)
        and now - session.changed_at < WAKES_AFTER_FAILURE
    ):
        state, reason = (
            State.UNHEALTHY,
            "Its last session failed. The next request in a moment starts another",
        )
    elif not session.takes_runs or (session.expires_at and session.expires_at <= now):
        state, reason = State.SUSPENDED, "It is being woken"
    elif session.state == Session.State.PAUSED:
        state, reason = State.PAUSED, "The session is paused. Resume it"
    elif not (session.is_serving and session.pod_ip):
        state, reason = State.STARTING, session.reason
    if state != State.ACTIVE:
        common["pod"] = None
    elif not port and (guest := session.guest):
        declared = tuple(
            (each.port, (session.pod_ip, session.pod_ports[each.name])) for each in surface.ports
        )
        common["pod"] = Pod(session.pk, session.generation, Tunnel(guest, declared))
    return Target(
        **common,
        name=session.name or session.pk,
        public=session.public,
        state=state,
        reason=reason,
        timer=Timer(session.pk, SESSION_ACTIVITY, session.idle_timeout_s),
        quiet_paths=surface.quiet_paths,
    )


VIEWS: dict[str, Any] = {Environment.kind: _environment, Instance.kind: _instance, Session.kind: _session}


def _common(row: Environment | Instance | Session, port: Port | None) -> dict[str, Any]:
    address = (row.pod_ip, row.pod_ports[port.name]) if port and row.pod_ip else None
    return {
        "kind": row.kind,
        "id": row.route_id,
        "id_of_row": row.pk,
        "organization": row.organization_id,
        "project": row.project_id,
        "halt": row.project.halt,
        "generation": row.generation,
        "pod": Pod(row.pk, row.generation, address) if address else None,
    }
