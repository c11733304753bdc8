"""The settings for running under an orchestrator: probes, idle connections, and how a process stops."""

import math
from typing import NamedTuple

from kimo import config
from kimo.core.durations import parse_duration


class ShutdownTimeouts(NamedTuple):
    delay_s: int = 0
    """How long a stopping server still takes requests, without keep-alive, so load balancers can notice."""
    grace_s: int = 5
    """How long it then waits for the requests that are in progress."""


def shutdown_timeouts() -> ShutdownTimeouts:
    """Return the timeouts of a graceful shutdown, from KIMO_STOP_DELAY_S and KIMO_STOP_GRACE_S."""

    def seconds(name: str, default: int, min_s: int) -> int:
        def parse(value: str) -> int:
            if not min_s <= (seconds := parse_duration(value)) <= 3600:
                raise ValueError
            return math.ceil(seconds)

        return config.parse_setting(name, str(default), parse, f"a duration from {min_s} s to an hour")

    delay_s, grace_s = ShutdownTimeouts()
    return ShutdownTimeouts(
        seconds("KIMO_STOP_DELAY_S", delay_s, 0), seconds("KIMO_STOP_GRACE_S", grace_s, 2)
    )


def keepalive_s() -> float:
    """Return how long the gateway keeps a client's idle connection open."""
    return config.seconds("KIMO_KEEPALIVE_S", "75")


def probe_address() -> tuple[str, int] | None:
    """Return the host and port for the liveness probe, or None if KIMO_PROBE_PORT is unset."""
    return (config.bind()[0], config.port("KIMO_PROBE_PORT", "")) if config.text("KIMO_PROBE_PORT") else None
