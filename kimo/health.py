from django.db import connection
from django.http import HttpRequest, JsonResponse
from redis import RedisError

from kimo.core import heartbeats, redis
from kimo.core.database import OUTAGE


def alive(request: HttpRequest) -> JsonResponse:
    return JsonResponse({"alive": True})


def ready(request: HttpRequest) -> JsonResponse:
    checks = {
        "database": _database_answers(),
        "redis": _redis_answers(),
        "beat_and_worker": heartbeats.is_beating(heartbeats.TICK),
        "courier": heartbeats.is_beating(heartbeats.COURIER),
        "porter": heartbeats.is_beating(heartbeats.PORTER),
        "watcher_and_runtime": heartbeats.is_beating(heartbeats.WATCH),
    }
    return JsonResponse(checks, status=200 if all(checks.values()) else 503)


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
