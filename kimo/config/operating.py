"""The settings for logs, metrics, rate limits and HTTPS."""

import re
from typing import Any

from kimo import config
from kimo.core.durations import parse_duration
from kimo.core.observability import logs

OWN_LOGGERS = ("kimo", "projects", "billing", "environments")


def logging() -> dict[str, Any]:
    """Return the `dictConfig` for KIMO_LOG_LEVEL and KIMO_LOG_FORMAT."""
    level = config.choice("KIMO_LOG_LEVEL", "warning", "info", "error").upper()
    formatter = {"text": logs.TextFormatter, "json": logs.JsonFormatter}[
        config.choice("KIMO_LOG_FORMAT", "text", "json")
    ]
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
            # Log only crashes: a 4xx, or a 503 that means "not yet", is no fault of Kimo's.
            "django.request": {"filters": [lambda record: record.exc_info and record.levelname == "ERROR"]},
            "psycopg.pool": {"level": "ERROR"},
        },
    }


def rate(name: str, default: str) -> tuple[int, float] | None:
    """Return the rate in the variable as (calls, window in seconds), or None if the limit is off."""

    def parse(value: str) -> tuple[int, float] | None:
        if value.lower() in ("off", "none", "0"):
            return None
        count, _, window = (part.strip() for part in value.lower().partition("/"))
        window = window or "min"
        max_calls, seconds = int(count), parse_duration(window if re.match(r"\d", window) else f"1{window}")
        if max_calls < 1 or seconds < 1:
            raise ValueError
        return max_calls, seconds

    return config.parse_setting(name, default, parse, "a rate such as 600/min or 100/10s, or off")


def https() -> dict[str, Any]:
    """Return Django's HTTPS settings, if the public URL is HTTPS. They never affect workloads' traffic."""
    public = config.public_url()
    if public.scheme != "https":
        return {}
    # With HSTS on subdomains, a browser would refuse plain HTTP to the workloads that are served there.
    workload_hosts = (f"any.{config.domain()}", config.tcp_host())
    hosts_workloads = any(host.endswith(f".{public.hostname}") for host in workload_hosts)
    return {
        "SECURE_SSL_REDIRECT": True,
        "SECURE_SSL_HOST": public.netloc,
        # Probes, Prometheus and meters call web itself, and not through the gateway.
        "SECURE_REDIRECT_EXEMPT": [r"^(healthz|readyz|metrics|api/v1/meter(/resources)?)/?$"],
        "SECURE_HSTS_SECONDS": round(config.seconds("KIMO_HSTS_S", "180d")),
        "SECURE_HSTS_INCLUDE_SUBDOMAINS": not hosts_workloads,
        "SECURE_HSTS_PRELOAD": not hosts_workloads,
        "SILENCED_SYSTEM_CHECKS": ["security.W005", "security.W021"] if hosts_workloads else [],
    }
