"""The checks behind `kimo doctor`, which makes them itself or asks the web process to."""

import time
from collections.abc import Iterator
from contextlib import suppress

import psycopg
from django.conf import settings
from django.db import DatabaseError, connection
from django.db.migrations.executor import MigrationExecutor
from redis import RedisError

from kimo.core import redis
from kimo.core.db.ids import new_id
from kimo.core.observability import heartbeats
from kimo.core.observability.checks import Check, failed, passed, skipped, warned
from kimo.ops import hooks

ANNOUNCEMENT_S = 3
MEND_DATABASE = (
    "`kimo up` starts its own, which logs to logs/postgres.log in KIMO_HOME. "
    "For another, start it, and check KIMO_DATABASE_URL."
)
MEND_REDIS = (
    "`kimo up` starts its own, which logs to logs/redis.log in KIMO_HOME. "
    "For another, start it, and check KIMO_REDIS_URL."
)
# Each process, its heartbeat, and what is not done without it.
PROCESSES = {
    "worker": (heartbeats.WORKER, "No pod is made or removed."),
    "beat": (heartbeats.TICK, "The tick does not run, so lost work is not taken up again."),
    "courier": (heartbeats.COURIER, "No webhook or email is sent."),
    "porter": (heartbeats.PORTER, "No snapshot, build or invoice is made."),
    "watcher": (heartbeats.WATCH, "Starts are slow, and the output of runs is not collected."),
}
# A heartbeat also stops when its process cannot reach these.
NEEDS = {"beat": ("worker", "database"), "watcher": ("runtime",)}


def examine() -> list[Check]:
    of_apps = (check for diagnose in hooks.find("diagnose") for check in diagnose())
    checks = [_database(), *_redis(), *of_apps, *_disk()]
    return _with_processes(checks)


def glance(*, database_answers: bool, redis_answers: bool) -> list[Check]:
    """What anyone may know. It is no more than /readyz says, and costs no more."""
    servers = {"database": (database_answers, MEND_DATABASE), "redis": (redis_answers, MEND_REDIS)}
    checks = [
        passed(name, "It answers.") if answers else failed(name, "Kimo cannot reach it.", mend)
        for name, (answers, mend) in servers.items()
    ]
    unseen = "That takes a staff key, or Kimo's own settings."
    return _with_processes(
        [*checks, *(skipped(name, unseen) for name in ("notifications", "runtime", "permissions")), *_disk()]
    )


def _database() -> Check:
    try:
        # Not through the pool, which would hide the cause behind a time-out.
        with psycopg.connect(**connection.get_connection_params()) as direct:
            version = direct.info.server_version // 10_000
            if direct.execute("SHOW transaction_read_only").fetchone() == ("on",):
                return failed("database", "It takes no writes.", "Point KIMO_DATABASE_URL at the primary.")
        migrations = MigrationExecutor(connection)
        missing = migrations.migration_plan(migrations.loader.graph.leaf_nodes())
    except (psycopg.Error, DatabaseError) as error:
        return failed("database", f"PostgreSQL cannot be used: {error}", MEND_DATABASE)
    if missing:
        return failed(
            "database", f"It lacks {len(missing)} of Kimo's migrations.", "Run `kimo manage setup`."
        )
    return passed("database", f"PostgreSQL {version}, with every migration.")


def _disk() -> Iterator[Check]:
    if settings.RUNTIME != "local":
        return
    if shortage := settings.DISK.shortage():
        yield failed("disk", shortage, "New work is taken again as soon as there is room.")
    else:
        yield passed("disk", "The disk of KIMO_HOME has room.")


def _redis() -> Iterator[Check]:
    try:
        redis.client().set(key := f"kimo:doctor:{new_id('key')}", 1, ex=1)
    except RedisError as error:
        yield failed("redis", f"Redis cannot be used: {error}", MEND_REDIS)
        yield skipped("notifications", "That needs Redis.")
        return
    yield _redis_setup()
    mend = (
        "Put `notify-keyspace-events Ex` in its configuration, and let Kimo's user subscribe. "
        "For now: `redis-cli config set notify-keyspace-events Ex`."
    )
    try:
        if _announces_expiry(f"{key}:brief"):
            yield passed("notifications", "Redis announces expired keys.")
        else:
            yield failed(
                "notifications", "Redis does not announce expired keys, so environments sleep late.", mend
            )
    except RedisError as error:
        yield failed("notifications", f"Kimo cannot listen for expired keys: {error}", mend)


def _redis_setup() -> Check:
    facts = {}
    with suppress(RedisError):  # Kimo's user need not be allowed to ask.
        facts = redis.client().info()
    if facts.get("cluster_enabled"):
        return failed("redis", "It is in cluster mode, which Kimo cannot use.", "Use a single primary.")
    if facts.get("maxmemory") and facts.get("maxmemory_policy", "noeviction") != "noeviction":
        detail = "When it is full it evicts timers, and environments in use would go to sleep."
        return warned("redis", detail, "Set its `maxmemory-policy` to `noeviction`.")
    return passed("redis", "It answers, and takes writes.")


def _announces_expiry(key: str) -> bool:
    """By trial, since hosted servers hide their configuration."""
    client = redis.client()
    with client.pubsub() as expiries:
        expiries.subscribe(f"__keyevent@{client.get_connection_kwargs().get('db', 0)}__:expired")
        expiries.get_message(timeout=ANNOUNCEMENT_S)
        client.set(key, 1, px=1)
        while client.exists(key):
            time.sleep(0.002)
        expiries.ping()  # The key is gone, so any announcement comes before the answer to this.
        while (message := expiries.get_message(timeout=ANNOUNCEMENT_S)) and message["type"] != "pong":
            if message["data"] == key:
                return True
    return False


def _with_processes(checks: list[Check]) -> list[Check]:
    for name, (heartbeat, effect) in PROCESSES.items():
        broken = {check.name for check in checks if check.status == "failed"}
        if heartbeats.is_beating(heartbeat):
            checks.append(passed(name, "It is at work."))
        elif causes := [each for each in ("redis", *NEEDS.get(name, ())) if each in broken]:
            checks.append(skipped(name, f"It cannot be heard until the {causes[0]} check passes."))
        else:
            mend = (
                f"Start `kimo up`, or `kimo serve {name}` with the same settings. If it runs, read its log."
            )
            checks.append(failed(name, f"It has been silent for {heartbeats.LIFETIME_S} s. {effect}", mend))
    return checks
