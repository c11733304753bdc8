"""The views for /healthz, /readyz and /metrics."""

from django.conf import settings
from django.db import DatabaseError, connection
from django.http import HttpRequest, HttpResponse, JsonResponse
from django.utils.crypto import constant_time_compare

from kimo.core import crypto, redis
from kimo.core.api import rate_limits
from kimo.core.api.errors import error_response
from kimo.core.db.connections import DATABASE_ERRORS
from kimo.core.errors import DatabaseUnavailable, Forbidden, KimoError, Unauthenticated
from kimo.core.observability import heartbeats
from projects.keys import find_key

PROMETHEUS_TEXT = "text/plain; version=0.0.4; charset=utf-8"

# The digests of the staff keys that have read the metrics from this process.
_scrapers: set[str] = set()


def alive(request: HttpRequest) -> JsonResponse:
    return JsonResponse({"alive": True})


def ready(request: HttpRequest) -> JsonResponse:
    """Report whether each server and process works: 200 if all do, else 503. `?verbose` gives details."""
    if "verbose" in request.GET:
        return _verbose_report(request)
    checks = {
        "database": _is_database_up(),
        "redis": redis.is_reachable(),
        "beat_and_worker": heartbeats.is_beating(heartbeats.TICK),
        "courier": heartbeats.is_beating(heartbeats.COURIER),
        "porter": heartbeats.is_beating(heartbeats.PORTER),
        "watcher_and_runtime": heartbeats.is_beating(heartbeats.WATCH),
    }
    if settings.RUNTIME == "local":
        checks["disk"] = not settings.DISK.describe_shortage()
    return JsonResponse(checks, status=200 if all(checks.values()) else 503)


def metrics(request: HttpRequest) -> HttpResponse:
    """Return the Prometheus metrics to a caller with a staff key or KIMO_METRICS_TOKEN."""
    from kimo.ops.prometheus import Scrape  # Imported on first use, to save memory.

    try:
        is_database_up = _authorize_scrape(request)
    except KimoError as error:
        return error_response(error)
    return HttpResponse(Scrape(try_database=is_database_up).text(), content_type=PROMETHEUS_TEXT)


def _authorize_scrape(request: HttpRequest) -> bool:
    """Authorize a scrape or raise KimoError. Returns False if the database turned out to be down.

    While it is down, a key is accepted if it was a staff key when this process last checked it.
    """
    secret = _bearer_token(request)
    if settings.METRICS_TOKEN and constant_time_compare(secret, settings.METRICS_TOKEN):
        return True
    try:
        key = find_key(secret) if secret else None
    except (DatabaseError, *DATABASE_ERRORS):
        if crypto.digest(secret) in _scrapers:
            return False
        raise DatabaseUnavailable from None
    if key and key.staff:
        _scrapers.add(key.digest)
        return True
    _scrapers.discard(crypto.digest(secret))
    if key:
        raise Forbidden("Only a staff key may read the metrics.")
    rate_limits.count_failure(request)
    raise Unauthenticated("Send a staff key or KIMO_METRICS_TOKEN: Authorization: Bearer <token>.")


def _bearer_token(request: HttpRequest) -> str:
    return request.headers.get("Authorization", "").rpartition(" ")[2]


def _verbose_report(request: HttpRequest) -> JsonResponse:
    """Return the checks for `kimo doctor`. Their causes name hosts and paths, so only staff get those."""
    from kimo.ops import diagnostics

    is_database_up = _is_database_up()
    is_staff = is_database_up and _is_staff(request)
    if is_staff:
        checks = diagnostics.run_checks()
    else:
        checks = diagnostics.run_public_checks(
            is_database_up=is_database_up, is_redis_up=redis.is_reachable()
        )
    report = {"complete": is_staff, "checks": [check._asdict() for check in checks]}
    return JsonResponse(report, status=503 if any(check.status == "failed" for check in checks) else 200)


def _is_staff(request: HttpRequest) -> bool:
    try:
        key = find_key(_bearer_token(request))
    except DatabaseError:  # It has no tables yet.
        return False
    return bool(key and key.staff)


def _is_database_up() -> bool:
    try:
        connection.ensure_connection()
        return connection.is_usable()
    except DATABASE_ERRORS:
        return False
