"""Queues reconciles when pods or nodes change and timers expire, and applies deadlines on time."""

import logging
import threading
import time
from collections.abc import Callable
from contextlib import closing, suppress
from datetime import timedelta
from functools import partial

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
from kimo.core.scheduling.fairness import working_for

RETRY_S = 0.5
DEADLINE_POLL_S = 0.2
# While a deadline is this near, deadlines are polled every DEADLINE_POLL_S, and otherwise once a second.
LOOKAHEAD = timedelta(seconds=1.5)
SILENT_AFTER_S = 10

log = logging.getLogger(__name__)


class Watcher:
    def __init__(self) -> None:
        self.stopping = threading.Event()
        self.reconciles = WorkQueue(partial(controllers.reconcile_or_enqueue, actor="watcher"), threads=4)
        self.sweeps = WorkQueue(lambda: controllers.reconcile("sweep"), threads=1)
        self.last_notice_at = -float("inf")
        self.redis_was_lost = False
        self.timers = {name: each.timers for name, each in pod_controllers().items() if each.timers}

    def run(self, *others: Callable[[], None]) -> None:
        """Run each watch, and each of `others`, on a thread of its own until `stopping` is set."""
        for watch in (self.watch_pods, self.watch_nodes, self.watch_timers, self.watch_deadlines, *others):
            threading.Thread(target=keep_running, args=[watch, self.stopping], daemon=True).start()
        while not self.stopping.wait(1):
            liveness.mark_alive()
            self._send_heartbeat()
            self.reconciles.retry()
            self.sweeps.retry()
        self.reconciles.close()
        self.sweeps.close()

    def watch_pods(self) -> None:
        """Queue a reconcile for the owner of each pod that changes, and a sweep after a gap in the events."""
        with connection_scope():
            runtime = current.workloads()
        try:
            with closing(runtime.watch()) as notices:
                for notice in notices:
                    self.last_notice_at = time.monotonic()
                    if self.stopping.is_set():
                        return
                    if notice.is_resync:
                        self._send_heartbeat()
                        self.sweeps.add()
                        continue
                    for pod in filter(_needs_reconcile, notice.pods):
                        with working_for(pod.ref.owner.project):  # A pod does not name its organization.
                            self.reconciles.add(pod.ref.owner.kind, pod.ref.owner.id)
        finally:
            self.last_notice_at = -float("inf")

    def watch_nodes(self) -> None:
        """Queue a reconcile for each node that changes."""
        with connection_scope():
            nodes = current.nodes()
        with closing(nodes.watch()) as names:
            for name in names:
                if self.stopping.is_set():
                    return
                if name:
                    self.reconciles.add(NODE, name)

    def watch_timers(self) -> None:
        """Queue a reconcile when an idle timer expires in Redis. After an outage, first renew all timers."""
        client = redis.client()
        try:
            with client.pubsub() as expiries:
                expiries.subscribe(f"__keyevent@{client.get_connection_kwargs().get('db', 0)}__:expired")
                _check_expiry_events()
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

    def watch_deadlines(self) -> None:
        """Apply deadlines as they pass. The tick does so too, but it may be queued behind many starts."""
        near: set[str] = set()
        while not self.stopping.wait(DEADLINE_POLL_S if near else 1):
            with connection_scope():
                near, _ = scheduler.find_due(LOOKAHEAD, with_rows=False)
                for name in near:
                    controllers.registry[name].apply_deadlines("watcher")

    def _on_expiry(self, key: str) -> None:
        """Queue a reconcile for the workload whose idle timer this Redis key was, if it was one."""
        for name, timers in self.timers.items():
            if owner_id := timers.owner_of(key):
                self.reconciles.add(name, owner_id)

    def _send_heartbeat(self) -> None:
        """Tell the other processes that the pod watch works, unless it has been silent for too long."""
        if (age_s := time.monotonic() - self.last_notice_at) < SILENT_AFTER_S:
            heartbeats.beat(heartbeats.WATCH)
            heartbeats.record_watch_age(age_s)


def keep_running(watch: Callable[[], None], stopping: threading.Event) -> None:
    """Call `watch` again whenever it returns or raises, until stopped. An outage is logged once."""
    last_error = ""
    while not stopping.is_set():
        try:
            watch()
        except (Unavailable, RedisError) as outage:
            if str(outage) != last_error:
                log.warning("Trying again until this passes: %s", outage)
            last_error = str(outage)
        except Exception:
            log.exception("%s failed", watch.__name__)
        stopping.wait(RETRY_S)


def _needs_reconcile(pod: Pod) -> bool:
    """Return whether a pod event is for a known controller, and says more than that a start has begun."""
    is_routine = pod.phase == Phase.PENDING and not (pod.has_problem or pod.ended_or_terminating or pod.ip)
    return pod.ref.owner.kind in pod_controllers() and not is_routine


def _check_expiry_events() -> None:
    """Log a warning if Redis is not configured to publish an event when a key expires."""
    with suppress(ResponseError):  # Hosted servers often hide their configuration.
        flags = redis.client().config_get("notify-keyspace-events").get("notify-keyspace-events") or ""
        if "E" not in flags or not {"x", "A"} & set(flags):
            log.warning(
                "Redis does not announce expired keys, so idle environments wait for the sweep. "
                "Add `notify-keyspace-events Ex` to its configuration."
            )
