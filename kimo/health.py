from django.db import DatabaseError, connection
from django.http import HttpRequest, JsonResponse
from redis import RedisError

from kimo.core import heartbeats, redis
from kimo.core.database import OUTAGE
from projects.access import find_key


def alive(request: HttpRequest) -> JsonResponse:
    return JsonResponse({"alive": True})


def ready(request: HttpRequest) -> JsonResponse:
    if "verbose" in request.GET:
        return _report(request)
    checks = {
        "database": _database_answers(),
        "redis": _redis_answers(),
        "beat_and_worker": heartbeats.is_beating(heartbeats.TICK),
        "courier": heartbeats.is_beating(heartbeats.COURIER),
        "porter": heartbeats.is_beating(heartbeats.PORTER),
        "watcher_and_runtime": heartbeats.is_beating(heartbeats.WATCH),
    }
    return JsonResponse(checks, status=200 if all(checks.values()) else 503)


def _report(request: HttpRequest) -> JsonResponse:
    """For `kimo doctor`. Causes name hosts and paths, so only staff are told them."""
    from kimo import checkup

    database_answers = _database_answers()
    is_staff = database_answers and _is_staff(request)
    if is_staff:
        checks = checkup.examine()
    else:
        checks = checkup.glance(database_answers=database_answers, redis_answers=_redis_answers())
    report = {"complete": is_staff, "checks": [check._asdict() for check in checks]}
    return JsonResponse(report, status=503 if any(check.status == "failed" for check in checks) else 200)


def _is_staff(request: HttpRequest) -> bool:
    try:
        key = find_key(request.headers.get("Authorization", "").rpartition(" ")[2])
    except DatabaseError:  # It has no tables yet.
        return False
    return bool(key and key.staff)


def _database_answers() -> bool:
    try:
        connection.ensure_connection()
        return connection.is_usable()
    except OUTAGE:
        return False


def _redis_answers() -> bool:
    try:
        return bool(redis.client().ping())
    except RedisError:
        return False
