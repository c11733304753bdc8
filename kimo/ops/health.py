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
from projects.access import find_key

PROMETHEUS_TEXT = "text/plain; version=0.0.4; charset=utf-8"

_scrapers: set[str] = set()


def alive(request: HttpRequest) -> JsonResponse:
    return JsonResponse({"alive": True})


def ready(request: HttpRequest) -> JsonResponse:
    if "verbose" in request.GET:
        return _report(request)
    checks = {
        "database": _database_answers(),
        "redis": redis.answers(),
        "beat_and_worker": heartbeats.is_beating(heartbeats.TICK),
        "courier": heartbeats.is_beating(heartbeats.COURIER),
        "porter": heartbeats.is_beating(heartbeats.PORTER),
        "watcher_and_runtime": heartbeats.is_beating(heartbeats.WATCH),
    }
    if settings.RUNTIME == "local":
        checks["disk"] = not settings.DISK.shortage()
    return JsonResponse(checks, status=200 if all(checks.values()) else 503)


def metrics(request: HttpRequest) -> HttpResponse:
    from kimo.ops.prometheus import Scrape  # Only where somebody asks: it takes memory.

    try:
        database_answers = _admit_scraper(request)
    except KimoError as refusal:
        return error_response(refusal)
    return HttpResponse(Scrape(try_database=database_answers).text(), content_type=PROMETHEUS_TEXT)


def _admit_scraper(request: HttpRequest) -> bool:
    """Returns False if the database turned out to be down. A key that was staff's until then still counts."""
    secret = _bearer(request)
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


def _bearer(request: HttpRequest) -> str:
    return request.headers.get("Authorization", "").rpartition(" ")[2]


def _report(request: HttpRequest) -> JsonResponse:
    """For `kimo doctor`. Causes name hosts and paths, so only staff are told them."""
    from kimo.ops import diagnostics

    database_answers = _database_answers()
    is_staff = database_answers and _is_staff(request)
    if is_staff:
        checks = diagnostics.examine()
    else:
        checks = diagnostics.glance(database_answers=database_answers, redis_answers=redis.answers())
    report = {"complete": is_staff, "checks": [check._asdict() for check in checks]}
    return JsonResponse(report, status=503 if any(check.status == "failed" for check in checks) else 200)


def _is_staff(request: HttpRequest) -> bool:
    try:
        key = find_key(_bearer(request))
    except DatabaseError:  # It has no tables yet.
        return False
    return bool(key and key.staff)


def _database_answers() -> bool:
    try:
        connection.ensure_connection()
        return connection.is_usable()
    except DATABASE_ERRORS:
        return False
