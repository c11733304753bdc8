"""Checks whether an environment whose timers have run out is still working, by its own report or its CPU."""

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

BUSY_CORES = 0.1
# The first sample is short, since most environments are idle. Later ones outlast a pause in the work.
FIRST_SAMPLE_S, MAX_SAMPLE_S = 2, 30
GUEST_TIMEOUT_S = 30
REPORT_TIMEOUT_S = 2
MAX_REPORT_BYTES = 2**20


def is_busy(environment: Environment, pod: Pod) -> bool:
    """Return whether the app's report or CPU use keeps the environment awake, and record the next check."""
    if time.time() < (environment.busy or {}).get("until", 0):
        return True
    return _reports_activity(environment, pod) or _uses_cpu(environment, pod)


def time_to_next_sample(environment: Environment) -> timedelta | None:
    """Return the time until the environment's CPU is next sampled, or None if it is not being sampled."""
    return timedelta(seconds=max(environment.busy["until"] - time.time(), 0)) if environment.busy else None


def is_past_max_busy(environment: Environment) -> bool:
    """Return whether the environment has been awake past its timers for its template's `max_busy_s`."""
    since = (environment.busy or {}).get("since")
    return since is not None and time.time() - since >= environment.definition.max_busy_s


def _reports_activity(environment: Environment, pod: Pod) -> bool:
    """Return whether the app reports recent use at its `idle_paths`. If so, restart the app timer."""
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
    """Return the JSON at each URL, or None where that fails. Time and size are capped: apps are untrusted."""
    import aiohttp  # Imported here to save memory, since most processes never need it.

    async def fetch(url: str) -> Any:
        with suppress(aiohttp.ClientError, TimeoutError, ValueError, RecursionError):
            async with client.get(url, allow_redirects=False, raise_for_status=True) as response:
                try:
                    await response.content.readexactly(MAX_REPORT_BYTES)
                except asyncio.IncompleteReadError as short_read:
                    return json.loads(short_read.partial)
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
                moment = datetime.fromisoformat(at)
                at = moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
            yield max(0, time.time() - at)


def _uses_cpu(environment: Environment, pod: Pod) -> bool:
    """Sample the pod's CPU time into `busy`, and return True until two samples show that the pod is idle.

    Returns False past `max_busy_s`, if CPU time cannot be read, or once the guest has been silent too long.
    """
    if not environment.definition.max_busy_s or is_past_max_busy(environment):
        return False
    last = environment.busy or {"since": time.time()}
    try:
        cpu_s, now = _cpu_seconds(pod), time.time()
    except guests.GuestNotReady:
        environment.update_if_changed(busy=last | {"until": time.time() + 1})
        if "at" in last:
            return time.time() - last["at"] < GUEST_TIMEOUT_S + MAX_SAMPLE_S
        return time.time() - last["since"] < GUEST_TIMEOUT_S
    if cpu_s is None:
        return False
    sample_s: float = FIRST_SAMPLE_S
    if "cpu_s" in last:
        if abs(cpu_s - last["cpu_s"]) < _busy_cores(environment) * (now - last["at"]):
            return False
        sample_s = max(sample_s, min(environment.agent_ttl_s / 2, environment.app_ttl_s / 2, MAX_SAMPLE_S))
    until = min(now + sample_s, last["since"] + environment.definition.max_busy_s)
    environment.update_if_changed(busy={"since": last["since"], "until": until, "cpu_s": cpu_s, "at": now})
    return True


def _cpu_seconds(pod: Pod) -> float | None:
    """Return the pod's CPU time, or None if unavailable. Raises GuestNotReady while the guest starts."""
    if (seconds := current.workloads().cpu_seconds(pod)) is not None:
        return seconds
    with suppress(guests.GuestFailed):
        guest = guests.get_client(pod.ref, guests.start(pod, known=guests.address_in(pod)))
        with suppress(KimoError):
            return asyncio.run(guest.with_timeout(guests.PROBE_TIMEOUT_S).cpu_seconds())
    return None


def _busy_cores(environment: Environment) -> float:
    """Return the CPU use that counts as busy: BUSY_CORES, or half of the tier's CPU if that is less."""
    with suppress(Invalid):  # The operator has removed its tier.
        return min(BUSY_CORES, get_tier(environment.definition.tier).cpu / 2)
    return BUSY_CORES
