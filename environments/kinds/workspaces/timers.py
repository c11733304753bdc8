"""An environment's two idle timers in Redis. Activity extends one, and it sleeps when both have run out."""

from collections.abc import Collection, Iterable
from contextlib import suppress
from itertools import islice

from django.db import transaction
from redis import RedisError

from environments.kinds.workspaces.models import Environment
from environments.workloads.routing import IdleTimer
from kimo.core import redis

PREFIXES = {"agent": "kimo:timeout:", "app": "kimo:app-timeout:"}
# This key never expires, so its absence means that Redis has lost its data, not that the timers ran out.
MARKER = "kimo:timers-kept"


def extend(timers: Iterable[tuple[str, str, float]], *, nx: bool = False, get: bool = False) -> list[object]:
    """Set each timer, given as (environment id, activity, seconds), and return Redis's replies.

    `nx` and `get` are the options of Redis's SET. Raises RedisError.
    """
    with redis.client().pipeline(transaction=False) as batch:
        for environment_id, activity, ttl_s in timers:
            batch.set(PREFIXES[activity] + environment_id, 1, px=round(ttl_s * 1000), nx=nx, get=get)
        return batch.execute()


def record_activity(timers: Collection[tuple[str, str, float]]) -> set[str]:
    """Extend the timers, and return the ids of environments that may be suspended already. Raises RedisError.

    A suspension locks the row while it checks the timers. So a caller that sets a timer, then locks the row
    and finds it active, knows that no suspension is under way.
    """
    earlier = extend(timers, get=True)
    revived = {timer[0] for timer, value in zip(timers, earlier, strict=True) if value is None}
    if not revived:
        return revived
    with transaction.atomic():
        active = Environment.objects.filter(pk__in=revived, state=Environment.State.ACTIVE).order_by("pk")
        return revived - set(active.select_for_update(no_key=True).values_list("pk", flat=True))


def _all_timers(environment: Environment) -> list[IdleTimer]:
    return [IdleTimer(environment.pk, activity, environment.ttl_s(activity)) for activity in PREFIXES]


def start(environment: Environment) -> None:
    """Set both timers to their full TTL. A Redis outage is ignored, since nothing is suspended during one."""
    with suppress(RedisError):
        extend(_all_timers(environment))


def extend_agent(environment: Environment) -> None:
    """Set the environment's agent timer to its full TTL, ignoring a Redis outage."""
    with suppress(RedisError):
        extend([(environment.pk, "agent", environment.agent_ttl_s)])


def shorten(environment: Environment) -> None:
    """Cut each of the environment's timers down to its TTL, which may have been lowered."""
    left = time_left([environment.pk])[environment.pk]
    with suppress(RedisError):
        extend(each for each in _all_timers(environment) if (left[f"{each.activity}_s"] or 0) > each.ttl_s)


def find_idle(environment_ids: Collection[str]) -> set[str]:
    """Return the ids whose timers have both expired, or no ids if Redis is down or has lost its data."""
    try:
        keys = [prefix + each for each in environment_ids for prefix in PREFIXES.values()]
        with redis.client().pipeline(transaction=False) as batch:
            # A full or read-only Redis cannot extend timers either, and this write makes it raise.
            batch.set(MARKER, 1, xx=True)
            batch.mget(MARKER, *keys)
            marker, *values = batch.execute()[1]
        if marker is None:
            renew_all()
            return set()
    except RedisError:
        return set()
    replies = iter(values)
    return {each for each in environment_ids if not any(list(islice(replies, len(PREFIXES))))}


def renew_all() -> None:
    """Start every missing timer of the running environments, and set the marker key. Raises RedisError."""
    running = Environment.objects.filter(state__in=Environment.pod_states).only("agent_ttl_s", "app_ttl_s")
    extend((timer for environment in running for timer in _all_timers(environment)), nx=True)
    redis.client().set(MARKER, 1)


def time_left(environment_ids: Collection[str]) -> dict[str, dict[str, float | None]]:
    """Return each environment's seconds left as `agent_s` and `app_s`, which are None if Redis is down."""
    timers = [(each, activity) for each in environment_ids for activity in PREFIXES]
    seconds: list[float | None] = [None] * len(timers)
    with suppress(RedisError), redis.client().pipeline(transaction=False) as batch:
        for each, activity in timers:
            batch.pttl(PREFIXES[activity] + each)
        seconds = [max(milliseconds, 0) / 1000 for milliseconds in batch.execute()]
    result: dict[str, dict[str, float | None]] = {each: {} for each in environment_ids}
    for (each, activity), left in zip(timers, seconds, strict=True):
        result[each][f"{activity}_s"] = left
    return result


def owner_of(key: str) -> str | None:
    """Return the id of the environment whose timer this Redis key is, or None for any other key."""
    return next((key.removeprefix(prefix) for prefix in PREFIXES.values() if key.startswith(prefix)), None)
