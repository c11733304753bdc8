"""How the gateway finds sessions, and wakes those that have a name."""

import re
from collections.abc import Collection
from contextlib import suppress
from datetime import timedelta

from django.db.models import Q
from django.utils import timezone

from environments.catalog.definition import PortDefinition
from environments.kinds.sandboxes import deadlines, lifecycle, restarts
from environments.kinds.sandboxes.models import Reason, Session, sessions
from environments.kinds.sandboxes.pauses import lifecycle as pauses
from environments.workloads.routing import IdleTimer, Route, RouteState, Routing
from kimo.core.errors import InvalidTransition, TryAgainSoon

# This keeps traffic from starting one failing session after another.
WAKE_DELAY_AFTER_FAILURE = timedelta(seconds=30)


def find(hosts: Collection[str]) -> dict[str, Session]:
    """Return the session at each host. A name's host leads to its newest session, even one that has ended."""
    rows = Session.objects.filter(Q(pk__in=hosts) | Q(line_id__in=hosts, has_name=True))
    found: dict[str, Session] = {}
    for row in rows.select_related("project"):
        if _is_usable(row):
            found[row.pk] = row
        if row.has_name and (row.accepts_runs or restarts.has_kept_files(row)):
            found[row.line_id] = row
    return found


def describe(session: Session, port: PortDefinition | None) -> Route:
    """Return the gateway's route to the session. With no `port`, the route leads through its guest."""
    state, reason = RouteState.ACTIVE, ""
    is_paused = session.state == Session.State.PAUSED or (session.has_id_as_name and not _is_usable(session))
    if is_paused and not session.auto_resume_s:
        state, reason = RouteState.PAUSED, "The session is paused. Resume it"
    elif _has_just_failed(session):
        state = RouteState.UNHEALTHY
        reason = "Its last session failed. The next request in a moment starts another"
    elif is_paused or not _is_usable(session):
        state, reason = RouteState.SUSPENDED, "It is being woken"
    elif not (session.is_serving and session.pod_ip):
        state, reason = RouteState.STARTING, session.reason
    timer, guest = IdleTimer(session.pk, "session", session.idle_timeout_s), None if port else session.guest
    route = Route(session.name or session.pk, session.public, state, reason, timer=timer, guest=guest)
    has_token = bool(session.token_key_ids)
    return route if port else route._replace(host_mask=session.host_mask, has_traffic_token=has_token)


def wake(timer: IdleTimer, state: RouteState, actor: str) -> bool:
    """Resume a paused session, or start the next one of its name. Returns whether that was tried."""
    if state == RouteState.SUSPENDED:
        with suppress(TryAgainSoon, InvalidTransition):
            session = sessions().get(pk=timer.owner_id)
            deadlines.end_if_overdue(session, actor)
            if session.auto_resume_s:
                pauses.resume_for_request(session, actor)
            else:
                lifecycle.wake(session, actor=actor)
    return state == RouteState.SUSPENDED


def record_activity(timers: Collection[IdleTimer]) -> Collection[str]:
    """Restart the sessions' idle timeouts. Returns no ids, because a session is never suspended."""
    deadlines.record_activity([(each.owner_id, each.ttl_s) for each in timers])
    return ()


def _is_usable(session: Session) -> bool:
    """Return whether the session has neither begun to end nor passed the end of its lifetime."""
    return session.accepts_runs and not (session.expires_at and session.expires_at <= timezone.now())


def _has_just_failed(session: Session) -> bool:
    """Return whether the session failed moments ago, for another reason than losing a host that it ran on."""
    has_lost_host = session.state_reason == Reason.HOST_FAILURE and session.started_at
    is_recent = timezone.now() - session.changed_at < WAKE_DELAY_AFTER_FAILURE
    return session.state == Session.State.FAILED and is_recent and not has_lost_host


ROUTING = Routing(
    find=find,
    describe=describe,
    host_pattern=re.compile(rf"{Session.id_prefix}-[a-z0-9]{{20}}"),
    serves_any_port=True,
    wake=wake,
    record_activity=record_activity,
)
