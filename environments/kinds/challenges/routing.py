"""How the gateway finds instances."""

import re
from collections.abc import Collection

from django.utils import timezone

from environments.catalog.definition import PortDefinition
from environments.kinds.challenges.models import STARTED_STATES, Instance
from environments.workloads.routing import Route, RouteState, Routing


def find(hosts: Collection[str]) -> dict[str, Instance]:
    """Return the started instance at each host, except those whose time is up but that have not ended yet."""
    rows = Instance.objects.filter(host__in=hosts, state__in=STARTED_STATES, expires_at__gt=timezone.now())
    return {row.host: row for row in rows.select_related("project", "seat")}


def describe(instance: Instance, port: PortDefinition | None) -> Route:
    """Return the instance's route. Its visitors are players, so it reveals neither causes nor logs."""
    state, reason = RouteState.ACTIVE, ""
    if instance.restarting and instance.state != Instance.State.UNHEALTHY:
        state, reason = RouteState.STARTING, "It is being restarted"
    elif not instance.pod_ip:
        state, reason = RouteState.UNHEALTHY, "The challenge is not answering. Wait a moment, or restart it"
    return Route(instance.seat.template_name, public=True, state=state, reason=reason)


ROUTING = Routing(find=find, describe=describe, host_pattern=re.compile(r"i-[a-z0-9]{26}"), has_logins=False)
