"""The two keep-alive timers of an environment. Activity extends one, and it sleeps when both have run out."""

from collections.abc import Collection, Iterable
from contextlib import suppress
from itertools import islice

from django.db import transaction
from redis import RedisError

from environments.kinds.workspaces.models import Environment
from kimo.core import redis

PREFIXES = {"agent": "kimo:timeout:", "app": "kimo:app-timeout:"}
# Never expires, so its absence tells an emptied Redis from timers that ran out.
MARKER = "kimo:timers-kept"


def extend(timers: Iterable[tuple[str, str, float]], *, nx: bool = False, get: bool = False) -> list[object]:
    """Set each (environment's id, activity, seconds), with SET's options and replies. Raises RedisError."""
    with redis.client().pipeline(transaction=False) as batch:
        for environment_id, activity, ttl_s in timers:
            batch.set(PREFIXES[activity] + environment_id, 1, px=round(ttl_s * 1000), nx=nx, get=get)
        return batch.execute()


def record_activity(timers: Collection[tuple[str, str, float]]) -> set[str]:
    """Extend timers, and return the environments that this may have come too late for. Raises RedisError.

    A suspension holds the row while it looks at the timers. So whoever sets a timer and then gets
    the row, still active, knows that no suspension is under way.
    """
    earlier = extend(timers, get=True)
    revived = {timer[0] for timer, value in zip(timers, earlier, strict=True) if value is None}
    if not revived:
        return revived
    with transaction.atomic():
        active = Environment.objects.filter(pk__in=revived, state=Environment.State.ACTIVE).order_by("pk")
        return revived - set(active.select_for_update(no_key=True).values_list("pk", flat=True))


def both(environment: Environment) -> list[tuple[str, str, float]]:
    return [(environment.pk, activity, environment.ttl_s(activity)) for activity in PREFIXES]


def start(environment: Environment) -> None:
    """Without Redis the start goes ahead: nothing is suspended until it is back and has fresh timers."""
    with suppress(RedisError):
        extend(both(environment))


def feed_agent(environment: Environment) -> None:
    with suppress(RedisError):
        extend([(environment.pk, "agent", environment.agent_ttl_s)])


def shorten(environment: Environment) -> None:
    """Cut each timer down to its TTL, which may have been lowered."""
    left = time_left([environment.pk])[environment.pk]
    with suppress(RedisError):
        extend(
            (id, activity, ttl)
            for id, activity, ttl in both(environment)
            if (left[f"{activity}_s"] or 0) > ttl
        )


def find_idle(environment_ids: Collection[str]) -> set[str]:
    """Those whose timers have both run out for certain. An outage proves nothing."""
    try:
        keys = [prefix + each for each in environment_ids for prefix in PREFIXES.values()]
        with redis.client().pipeline(transaction=False) as batch:
            # A Redis that is full, or a replica, refuses this write as it does every extension.
            batch.set(MARKER, 1, xx=True)
            batch.mget(MARKER, *keys)
            marker, *values = batch.execute()[1]
        if marker is None:
            renew_all()
            return set()
    except RedisError:
        return set()
    alive = iter(values)
    return {each for each in environment_ids if not any(list(islice(alive, len(PREFIXES))))}


def renew_all() -> None:
    running = Environment.objects.filter(state__in=Environment.pod_states).only("agent_ttl_s", "app_ttl_s")
    extend((timer for environment in running for timer in both(environment)), nx=True)
    redis.client().set(MARKER, 1)


def time_left(environment_ids: Collection[str]) -> dict[str, dict[str, float | None]]:
    """Seconds on each timer, or None where Redis cannot say."""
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
    return next((key.removeprefix(prefix) for prefix in PREFIXES.values() if key.startswith(prefix)), None)
