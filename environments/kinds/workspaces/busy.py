"""Whether an environment whose timers have run out is still at work, by its own report or by its CPU."""

import asyncio
import json
import time
from collections.abc import Iterator
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from typing import Any

from redis import RedisError

from billing.tiers import get_tier
from environments.controller import guests
from environments.kinds.workspaces import timers
from environments.kinds.workspaces.models import Environment
from environments.runtime import current
from environments.runtime.pod import Pod
from kimo.core.db.connections import release_connection
from kimo.core.errors import Invalid, KimoError
from kimo.core.networks import host_and_port

# It is busy from this part of one core, or from half of its tier's CPU if that is less.
BUSY_CPU = 0.1
# The first sample is short, since most environments are idle. Later ones outlast a pause in the work.
FIRST_SAMPLE_S, LONGEST_SAMPLE_S = 2, 30
GUEST_TIMEOUT_S = 30
REPORT_TIMEOUT_S = 2
MAX_REPORT_BYTES = 2**20


def is_busy(environment: Environment, pod: Pod) -> bool:
    """Return whether it should stay awake for now, and record when to look again."""
    if time.time() < (environment.busy or {}).get("until", 0):
        return True
    return _reports_activity(environment, pod) or _uses_cpu(environment, pod)


def next_look(environment: Environment) -> timedelta | None:
    """Return the time until its CPU is to be sampled again, or None if its timers are what keeps it awake."""
    return timedelta(seconds=max(environment.busy["until"] - time.time(), 0)) if environment.busy else None


def is_at_ceiling(environment: Environment) -> bool:
    """Return whether it has been awake past its timers for as long as its template allows."""
    since = (environment.busy or {}).get("since")
    return since is not None and time.time() - since >= environment.definition.max_busy_s


def _reports_activity(environment: Environment, pod: Pod) -> bool:
    """Ask the template's `idle_paths`. If the app was in use lately, its timer counts from then."""
    definition = environment.definition
    if not definition.idle_paths:
        return False
    origin = f"http://{host_and_port(pod.ip, pod.ports[definition.http_ports[0].name])}"
    release_connection()
    reports = asyncio.run(_fetch_reports([origin + path for path in definition.idle_paths]))
    idle_s = min((each for report in reports for each in _idle_times(report)), default=float("inf"))
    if (left_s := environment.app_ttl_s - idle_s) < 0.1:
        return False
    with suppress(RedisError):
        timers.extend([(environment.pk, "app", left_s)], nx=True)
    environment.update_if_changed(busy=None)
    return True


async def _fetch_reports(urls: list[str]) -> list[Any]:
    """Return the JSON at each address that has some. The app is hostile, so it gets little time and room."""
    import aiohttp  # Late, since most processes never need it.

    async def fetch(url: str) -> Any:
        with suppress(aiohttp.ClientError, TimeoutError, ValueError, RecursionError):
            async with client.get(url, allow_redirects=False, raise_for_status=True) as answer:
                try:
                    await answer.content.readexactly(MAX_REPORT_BYTES)
                except asyncio.IncompleteReadError as whole:
                    return json.loads(whole.partial)
        return None

    timeout = aiohttp.ClientTimeout(REPORT_TIMEOUT_S)
    async with aiohttp.ClientSession(
        timeout=timeout, auto_decompress=False, skip_auto_headers=["Accept-Encoding"]
    ) as client:
        return await asyncio.gather(*map(fetch, urls))


def _idle_times(report: Any) -> Iterator[float]:
    """Yield the seconds since each activity in a report, which is one object or a list of them."""
    for each in report if isinstance(report, list) else [report]:
        if not isinstance(each, dict):
            continue
        if each.get("busy") is True or each.get("execution_state") == "busy":
            yield 0
        with suppress(KeyError, TypeError, ValueError, OverflowError):
            at = each["last_activity"]
            if isinstance(at, str):
                at = (moment := datetime.fromisoformat(at)).replace(tzinfo=moment.tzinfo or UTC).timestamp()
            yield max(0, time.time() - at)


def _uses_cpu(environment: Environment, pod: Pod) -> bool:
    """Sample its CPU time. It counts as busy until two samples show that it is not."""
    if not environment.definition.max_busy_s or is_at_ceiling(environment):
        return False
    last = environment.busy or {"since": time.time()}
    try:
        cpu_s, now = _cpu_seconds(pod), time.time()
    except guests.GuestNotReady:
        environment.update_if_changed(busy=last | {"until": time.time() + 1})
        return time.time() - last.get("at", last["since"]) < GUEST_TIMEOUT_S + LONGEST_SAMPLE_S * (
            "at" in last
        )
    if cpu_s is None or (
        "cpu_s" in last and abs(cpu_s - last["cpu_s"]) < _threshold(environment) * (now - last["at"])
    ):
        return False
    shortest_ttl_s = min(environment.agent_ttl_s, environment.app_ttl_s)
    sample_s = max(FIRST_SAMPLE_S, min(shortest_ttl_s / 2, LONGEST_SAMPLE_S) if "cpu_s" in last else 0)
    until = min(now + sample_s, last["since"] + environment.definition.max_busy_s)
    environment.update_if_changed(busy={"since": last["since"], "until": until, "cpu_s": cpu_s, "at": now})
    return True


def _cpu_seconds(pod: Pod) -> float | None:
    """Return the pod's CPU time, or None if it cannot be had. Raises NotYet while its guest is starting."""
    if (seconds := current.workloads().cpu_seconds(pod)) is not None:
        return seconds
    with suppress(guests.GuestFailed):
        guest = guests.reach(pod.ref, guests.start(pod, known=guests.place_in(pod)))
        with suppress(KimoError):
            return asyncio.run(guest.within(guests.HELLO_S).cpu_seconds())
    return None


def _threshold(environment: Environment) -> float:
    with suppress(Invalid):  # The operator has removed its tier.
        return min(BUSY_CPU, get_tier(environment.definition.tier).cpu / 2)
    return BUSY_CPU
