"""The settings for running under an orchestrator: probes, and how a process stops."""

import math
from typing import NamedTuple

from kimo import config
from kimo.core.durations import parse_duration


class Stop(NamedTuple):
    delay_s: int = 0
    """It goes on taking requests, and ends each connection with its answer, while balancers hear of it."""
    grace_s: int = 5
    """After that, for the answers that are under way."""


def stop() -> Stop:
    def seconds(name: str, default: int, least: int) -> int:
        def parse(value: str) -> int:
            if not least <= (seconds := parse_duration(value)) <= 3600:
                raise ValueError
            return math.ceil(seconds)

        return config.parsed(name, str(default), parse, f"a duration from {least} s to an hour")

    usual = Stop()
    return Stop(
        seconds("KIMO_STOP_DELAY_S", usual.delay_s, 0), seconds("KIMO_STOP_GRACE_S", usual.grace_s, 2)
    )


def probe_address() -> tuple[str, int] | None:
    return (config.bind()[0], config.port("KIMO_PROBE_PORT", "")) if config.text("KIMO_PROBE_PORT") else None
