"""What a kind of workload tells the gateway: which row has a host, how it is doing, and how to wake it."""

import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from enum import StrEnum, auto
from typing import Generic, NamedTuple, TypeVar

from environments.catalog.definition import PortDefinition
from environments.guest.client import Guest
from environments.workloads.models import Workload

W = TypeVar("W", bound=Workload)


class RouteState(StrEnum):
    """As much of a workload's state as matters to a visitor. Requests are forwarded only while ACTIVE."""

    STARTING = auto()
    ACTIVE = auto()
    UNHEALTHY = auto()
    SUSPENDED = auto()
    PAUSED = auto()
    FAILED = auto()


class IdleTimer(NamedTuple):
    """The timer that requests to a port extend."""

    owner_id: str
    activity: str
    ttl_s: float


class Route(NamedTuple):
    name: str
    public: bool
    state: RouteState
    reason: str = ""
    last_logs: str = ""
    timer: IdleTimer | None = None
    """None for a workload that never sleeps."""
    reads_idle_paths: bool = False
    """Whether the kind asks a template's `idle_paths` before it suspends a workload."""
    guest: Guest | None = None
    """It relays connections to ports that the template does not declare."""
    host_mask: str = ""
    """For a port asked for by number, the Host header to send it, with ${PORT} for that number."""
    has_traffic_token: bool = False
    """Whether an E2B program has been given a token for it, and so expects 403 for a request without one."""


@dataclass(frozen=True, kw_only=True)
class Routing(Generic[W]):
    find: Callable[[Collection[str]], Mapping[str, W]]
    """Takes the first labels of host names, and returns the workloads found at them, with their projects."""
    describe: Callable[[W, PortDefinition | None], Route]
    """Returns the route to a port. That is None for a port asked for by number."""
    host_pattern: re.Pattern[str] | None = None
    """The form of its hosts, which no other kind may use. Without one, users choose their hosts."""
    serves_any_port: bool = False
    """Whether `<number>-<host>` leads to any port, through the guest."""
    has_logins: bool = True
    """Whether the gateway answers login links at its hosts, and does not forward that path."""
    wake: Callable[[IdleTimer, RouteState, str], bool] = lambda timer, state, actor: False
    """Starts the timer's owner, for which a request waits. Returns whether its row may have changed."""
    retry: Callable[[str, str], None] | None = None
    """Takes an id and an actor, and starts a FAILED workload again for the button on the gateway's page."""
    record_activity: Callable[[Collection[IdleTimer]], Collection[str]] = lambda timers: ()
    """Extends the timers, and returns the ids of the workloads that may have been suspended meanwhile."""
