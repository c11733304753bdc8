"""The problems of the whole installation, which every page of the console shows while they last."""

from collections.abc import Callable

from django.conf import settings

from kimo.core import redis
from kimo.core.observability import heartbeats
from projects.access import Scope

SILENT_PROCESSES = {
    heartbeats.WATCH: "The runtime or its watcher does not answer. What is shown here may be out of date.",
    heartbeats.TICK: "The worker or beat does not answer, so nothing starts or stops.",
    heartbeats.COURIER: "The courier does not answer, so webhooks and email wait.",
    heartbeats.PORTER: "The porter does not answer, so builds and snapshots wait.",
}

checks: list[Callable[[Scope], str]] = []
"""Further checks, which apps add. Each returns a message for the user, or "" if all is well."""


def describe_all(scope: Scope) -> list[str]:
    """Return a message for each problem: a full disk, Redis or a process being down, or an app's own."""
    messages = [settings.RUNTIME == "local" and settings.DISK.describe_shortage()]
    if redis.is_reachable():
        messages += [text for name, text in SILENT_PROCESSES.items() if not heartbeats.is_beating(name)]
    else:
        messages.append("Redis does not answer, so nothing starts or is suspended.")
    return [each for each in (*messages, *(check(scope) for check in checks)) if each]
