"""The checks behind `kimo doctor`, which runs them itself or asks the web process to."""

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
from kimo.core.storage import objects
from kimo.ops import hooks

NOTIFICATION_TIMEOUT_S = 3
FIX_DATABASE = (
    "`kimo up` starts its own, which logs to logs/postgres.log in KIMO_HOME. "
    "For another, start it, and check KIMO_DATABASE_URL."
)
FIX_REDIS = (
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
# A process's heartbeat also stops when one of these checks fails.
NEEDS = {"beat": ("worker", "database"), "watcher": ("runtime",)}


def run_checks() -> list[Check]:
    """Run every check, and return the results. They name hosts and paths, so they are for staff only."""
    app_checks = (check for diagnose in hooks.find("diagnose") for check in diagnose())
    database, redis_checks = _check_database(), list(_check_redis())
    checks = [database, *redis_checks, *app_checks, _check_object_storage(), *_check_disk()]
    if "failed" not in (database.status, redis_checks[0].status):
        checks += [check for diagnose in hooks.find("diagnose_with_database") for check in diagnose()]
    return _add_process_checks(checks)


def run_public_checks(*, is_database_up: bool, is_redis_up: bool) -> list[Check]:
    """Return the checks that anyone may see. They reveal no more than /readyz, and cost no more."""
    servers = {"database": (is_database_up, FIX_DATABASE), "redis": (is_redis_up, FIX_REDIS)}
    checks = [
        passed(name, "It answers.") if is_up else failed(name, "Kimo cannot reach it.", fix)
        for name, (is_up, fix) in servers.items()
    ]
    for name in ("notifications", "runtime", "permissions"):
        checks.append(skipped(name, "That takes a staff key, or Kimo's own settings."))
    return _add_process_checks([*checks, *_check_disk()])


def _check_database() -> Check:
    """Check that PostgreSQL can be reached, takes writes, and has every migration."""
    try:
        # Not through the pool, which would hide the cause behind a timeout.
        with psycopg.connect(**connection.get_connection_params()) as direct:
            version = direct.info.server_version // 10_000
            if direct.execute("SHOW transaction_read_only").fetchone() == ("on",):
                return failed("database", "It takes no writes.", "Point KIMO_DATABASE_URL at the primary.")
        migrations = MigrationExecutor(connection)
        missing = migrations.migration_plan(migrations.loader.graph.leaf_nodes())
    except (psycopg.Error, DatabaseError) as error:
        return failed("database", f"PostgreSQL cannot be used: {error}", FIX_DATABASE)
    if missing:
        return failed("database", f"It lacks {len(missing)} migrations.", "Run `kimo manage setup`.")
    return passed("database", f"PostgreSQL {version}, with every migration.")


def _check_object_storage() -> Check:
    """Check that an object can be written, read back and deleted where snapshots are stored."""
    key = f"doctor-{new_id('key')}"
    fix = "Check KIMO_OBJECTS, and that Kimo may put, get, list and delete objects there."
    try:
        objects.put(key, key.encode())
        try:
            is_intact = objects.get(key) == key.encode()
        finally:
            objects.delete(key)
    except objects.StorageError as error:
        return failed("objects", f"{error.message} No snapshot can be relied on.", fix)
    if not is_intact:
        return failed("objects", "Object storage has returned other bytes than were written.", fix)
    return passed("objects", "Object storage can be written and read.")


def _check_disk() -> Iterator[Check]:
    """Yield the check of KIMO_HOME's free space, if the runtime is local."""
    if settings.RUNTIME != "local":
        return
    if shortage := settings.DISK.describe_shortage():
        yield failed("disk", shortage, "New work is taken again as soon as there is room.")
    else:
        yield passed("disk", "The disk of KIMO_HOME has room.")


def _check_redis() -> Iterator[Check]:
    """Yield the check of Redis itself, and then that of its notifications of expired keys."""
    try:
        redis.client().set(key := f"kimo:doctor:{new_id('key')}", 1, ex=1)
    except RedisError as error:
        yield failed("redis", f"Redis cannot be used: {error}", FIX_REDIS)
        yield skipped("notifications", "That needs Redis.")
        return
    yield _check_redis_config()
    fix = (
        "Put `notify-keyspace-events Ex` in its configuration, and let Kimo's user subscribe. "
        "For now: `redis-cli config set notify-keyspace-events Ex`."
    )
    try:
        if _announces_expiry(f"{key}:brief"):
            yield passed("notifications", "Redis announces expired keys.")
        else:
            detail = "Redis does not announce expired keys, so environments sleep late."
            yield failed("notifications", detail, fix)
    except RedisError as error:
        yield failed("notifications", f"Kimo cannot listen for expired keys: {error}", fix)


def _check_redis_config() -> Check:
    """Check that Redis is not in cluster mode and does not evict keys, as far as INFO is allowed."""
    info = {}
    with suppress(RedisError):  # Kimo's user need not be allowed to ask.
        info = redis.client().info()
    if info.get("cluster_enabled"):
        return failed("redis", "It is in cluster mode, which Kimo cannot use.", "Use a single primary.")
    if info.get("maxmemory") and info.get("maxmemory_policy", "noeviction") != "noeviction":
        detail = "When it is full it evicts timers, and environments in use would go to sleep."
        return warned("redis", detail, "Set its `maxmemory-policy` to `noeviction`.")
    return passed("redis", "It answers, and takes writes.")


def _announces_expiry(key: str) -> bool:
    """Let `key` expire, and return whether Redis announced it. Hosted servers hide their configuration."""
    client = redis.client()
    with client.pubsub() as expiries:
        expiries.subscribe(f"__keyevent@{client.get_connection_kwargs().get('db', 0)}__:expired")
        expiries.get_message(timeout=NOTIFICATION_TIMEOUT_S)
        client.set(key, 1, px=1)
        while client.exists(key):
            time.sleep(0.002)
        expiries.ping()  # The key is gone, so any announcement comes before the answer to this.
        while (message := expiries.get_message(timeout=NOTIFICATION_TIMEOUT_S)) and message["type"] != "pong":
            if message["data"] == key:
                return True
    return False


def _add_process_checks(checks: list[Check]) -> list[Check]:
    """Append a check of each process's heartbeat, skipped if it depends on a check that has failed."""
    for name, (heartbeat, effect) in PROCESSES.items():
        broken = {check.name for check in checks if check.status == "failed"}
        if heartbeats.is_beating(heartbeat):
            checks.append(passed(name, "It is running."))
        elif causes := [each for each in ("redis", *NEEDS.get(name, ())) if each in broken]:
            checks.append(skipped(name, f"It cannot be checked until the {causes[0]} check passes."))
        else:
            fix = f"Start `kimo up`, or `kimo serve {name}` with the same settings. If it runs, read its log."
            checks.append(failed(name, f"No heartbeat for {heartbeats.LIFETIME_S} s. {effect}", fix))
    return checks
