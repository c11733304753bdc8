"""Turns the runtime's events, expired timers and the time into calls on the kinds. It decides nothing."""

import logging
import threading
import time
from collections.abc import Callable
from contextlib import closing, suppress
from datetime import timedelta

from redis import RedisError, ResponseError

from environments.controller.registry import NODE, pod_controllers
from environments.controller.workqueue import WorkQueue
from environments.runtime import current
from environments.runtime.pod import Phase, Pod
from kimo.core import redis
from kimo.core.db.connections import connection_scope
from kimo.core.errors import Unavailable
from kimo.core.observability import heartbeats, liveness
from kimo.core.scheduling import controllers, scheduler

RETRY_S = 0.5
CLOCK_S = 0.2
# How near a moment must be for the clock to be looked at more often than the tick does.
LOOK_AHEAD = timedelta(seconds=1.5)
SILENT_AFTER_S = 10

log = logging.getLogger(__name__)


class Watcher:
    def __init__(self) -> None:
        self.stopping = threading.Event()
        self.reconciles = WorkQueue(
            lambda kind, id: controllers.reconcile_or_enqueue(kind, id, "watcher"), threads=4
        )
        self.sweeps = WorkQueue(lambda: controllers.reconcile("sweep"), threads=1)
        self.heard_at = -float("inf")
        self.redis_was_lost = False
        self.timers = {name: each.timers for name, each in pod_controllers().items() if each.timers}

    def run(self, *others: Callable[[], None]) -> None:
        for follow in (self.follow_pods, self.follow_nodes, self.follow_timers, self.follow_clock, *others):
            threading.Thread(target=self._persist, args=[follow], daemon=True).start()
        while not self.stopping.wait(1):
            liveness.pulse()
            self._beat()
            self.reconciles.retry()
            self.sweeps.retry()
        self.reconciles.close()
        self.sweeps.close()

    def follow_pods(self) -> None:
        with connection_scope():
            runtime = current.workloads()
        try:
            with closing(runtime.watch()) as notices:
                for notice in notices:
                    self.heard_at = time.monotonic()
                    if self.stopping.is_set():
                        return
                    if notice.after_gap:
                        self._beat()
                        self.sweeps.add()
                        continue
                    for pod in filter(_is_news, notice.pods):
                        self.reconciles.add(pod.ref.owner.kind, pod.ref.owner.id)
        finally:
            self.heard_at = -float("inf")

    def follow_nodes(self) -> None:
        with connection_scope():
            nodes = current.nodes()
        with closing(nodes.watch()) as names:
            for name in names:
                if self.stopping.is_set():
                    return
                if name:
                    self.reconciles.add(NODE, name)

    def follow_timers(self) -> None:
        client = redis.client()
        try:
            with client.pubsub() as expiries:
                expiries.subscribe(f"__keyevent@{client.get_connection_kwargs().get('db', 0)}__:expired")
                _check_notifications()
                if self.redis_was_lost:
                    with connection_scope():
                        for timers in self.timers.values():
                            timers.renew_all()
                    self.redis_was_lost = False
                self.sweeps.add()
                while not self.stopping.is_set():
                    if (message := expiries.get_message(timeout=2)) is None:
                        expiries.ping()
                        message = expiries.get_message(timeout=redis.TIMEOUT_S)
                    if message is None:
                        raise RedisError("Redis does not answer.")
                    if message["type"] == "message":
                        self._on_expiry(message["data"])
        except RedisError:
            self.redis_was_lost = True
            raise

    def follow_clock(self) -> None:
        """The tick does this too, but it may have to queue behind a crowd of starts."""
        near: set[str] = set()
        while not self.stopping.wait(CLOCK_S if near else 1):
            with connection_scope():
                near, _ = scheduler.find_due(LOOK_AHEAD, with_rows=False)
                for name in near:
                    controllers.registry[name].apply_deadlines("watcher")

    def _on_expiry(self, key: str) -> None:
        for name, timers in self.timers.items():
            if owner_id := timers.owner_of(key):
                self.reconciles.add(name, owner_id)

    def _beat(self) -> None:
        if (age_s := time.monotonic() - self.heard_at) < SILENT_AFTER_S:
            heartbeats.beat(heartbeats.WATCH)
            heartbeats.note_watch(age_s)

    def _persist(self, follow: Callable[[], None]) -> None:
        last_complaint = ""
        while not self.stopping.is_set():
            try:
                follow()
            except (Unavailable, RedisError) as outage:
                if str(outage) != last_complaint:
                    log.warning("Trying again until this passes: %s", outage)
                last_complaint = str(outage)
            except Exception:
                log.exception("%s failed", follow.__name__)
            self.stopping.wait(RETRY_S)


def _is_news(pod: Pod) -> bool:
    """The first events of every start say only that it has begun."""
    is_routine = pod.phase == Phase.PENDING and not (pod.in_trouble or pod.gone or pod.ip)
    return pod.ref.owner.kind in pod_controllers() and not is_routine


def _check_notifications() -> None:
    with suppress(ResponseError):  # Hosted servers often hide their configuration.
        flags = redis.client().config_get("notify-keyspace-events").get("notify-keyspace-events") or ""
        if "E" not in flags or not {"x", "A"} & set(flags):
            log.warning(
                "Redis does not announce expired keys, so idle environments wait for the sweep. "
                "Add `notify-keyspace-events Ex` to its configuration."
            )
