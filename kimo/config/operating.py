"""The settings for logs, metrics, rate limits and HTTPS."""

import re
from typing import Any

from kimo import config
from kimo.core.durations import parse_duration

OWN_LOGGERS = ("kimo", "projects", "billing", "environments")


def logging() -> dict[str, Any]:
    level = config.choice("KIMO_LOG_LEVEL", "warning", "info", "error").upper()
    formatter = f"kimo.core.observability.logs.{config.choice('KIMO_LOG_FORMAT', 'text', 'json').title()}"
    # At info, libraries write the addresses that they call, and a webhook's may hold a token.
    others = "WARNING" if level == "INFO" else level
    return {
        "version": 1,
        "disable_existing_loggers": False,
        "formatters": {"line": {"()": formatter}},
        "handlers": {"stderr": {"class": "logging.StreamHandler", "formatter": "line"}},
        "root": {"handlers": ["stderr"], "level": others},
        "loggers": {
            **{name: {"level": level} for name in OWN_LOGGERS},
            "django": {"level": others},
            # A refusal, or a 503 that means "not yet", is no fault of Kimo's.
            "django.request": {"filters": [lambda record: record.exc_info and record.levelname == "ERROR"]},
            "psycopg.pool": {"level": "ERROR"},
        },
    }


def rate(name: str, default: str) -> tuple[int, float] | None:
    """So many in so many seconds, or None for no limit."""

    def parse(value: str) -> tuple[int, float] | None:
        if value.lower() in ("off", "none", "0"):
            return None
        count, _, window = (part.strip() for part in value.lower().partition("/"))
        window = window or "min"
        most, seconds = int(count), parse_duration(window if re.match(r"\d", window) else f"1{window}")
        if most < 1 or seconds < 1:
            raise ValueError
        return most, seconds

    return config.parsed(name, default, parse, "a rate such as 600/min or 100/10s, or off")


def https() -> dict[str, Any]:
    """Django's settings for it. They touch only what web answers, and never a workload's traffic."""
    public = config.public_url()
    if public.scheme != "https":
        return {}
    # A browser would refuse plain HTTP to these.
    hosts_workloads = any(
        host.endswith(f".{public.hostname}") for host in (f"any.{config.domain()}", config.tcp_host())
    )
    return {
        "SECURE_SSL_REDIRECT": True,
        "SECURE_SSL_HOST": public.netloc,
        # Probes, Prometheus and meters call web itself, and not through the gateway.
        "SECURE_REDIRECT_EXEMPT": [r"^(healthz|readyz|metrics|api/v1/meter)/?$"],
        "SECURE_HSTS_SECONDS": round(config.seconds("KIMO_HSTS_S", "180d")),
        "SECURE_HSTS_INCLUDE_SUBDOMAINS": not hosts_workloads,
        "SECURE_HSTS_PRELOAD": not hosts_workloads,
        "SILENCED_SYSTEM_CHECKS": ["security.W005", "security.W021"] if hosts_workloads else [],
    }
