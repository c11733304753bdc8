"""How the gateway finds and wakes environments."""

from collections.abc import Collection
from contextlib import suppress

from environments.catalog.definition import PortDefinition
from environments.kinds.workspaces import lifecycle, timers
from environments.kinds.workspaces.models import LIVE, Environment, environments
from environments.workloads.routing import IdleTimer, Route, RouteState, Routing
from kimo.core.errors import InvalidTransition, NotReady
from kimo.core.observability import heartbeats


def find(hosts: Collection[str]) -> dict[str, Environment]:
    """Return the live environment at each of the hosts that has one."""
    rows = Environment.objects.select_related("project").filter(LIVE, host__in=hosts)
    rows = rows.prefetch_related("ownership__shared_with")
    return {row.host: row for row in rows}


def describe(environment: Environment, port: PortDefinition | None) -> Route:
    """Return the gateway's route to the environment's port, with the idle timer that requests extend."""
    assert port
    return Route(
        environment.name,
        environment.public,
        RouteState(environment.state),
        environment.reason,
        environment.last_logs,
        IdleTimer(environment.pk, port.activity, environment.ttl_s(port.activity)),
        reads_idle_paths=True,
    )


def wake(timer: IdleTimer, state: RouteState, actor: str) -> bool:
    """Start the environment, or poll its pod while the watcher is down. Returns whether it did either."""
    if state == RouteState.STARTING and heartbeats.is_beating(heartbeats.WATCH):
        return False
    with suppress(NotReady, lifecycle.EnvironmentHasFailed, InvalidTransition):
        lifecycle.ensure(environments().get(pk=timer.owner_id), timer.activity, actor=actor)
    return True


def retry(environment_id: str, actor: str) -> None:
    """Start a failed environment again, for the button on the gateway's error page."""
    with suppress(InvalidTransition):  # Another visitor has pressed the button.
        lifecycle.retry(environments().get(pk=environment_id), actor=actor)


ROUTING = Routing(
    find=find, describe=describe, wake=wake, retry=retry, record_activity=timers.record_activity
)
