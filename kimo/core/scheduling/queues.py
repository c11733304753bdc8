"""The base task class, and the measurement of how long each queue's tasks have been waiting."""

import json
import logging
import time
from typing import Any

from celery import Task

from kimo.core import best_effort, redis
from kimo.core.db.ids import find_id
from kimo.core.observability import heartbeats, logs
from kimo.core.scheduling import deduplication
from kimo.core.scheduling.fairness import current_tenant

# Each process that runs tasks, and its queue.
QUEUES = {heartbeats.WORKER: "celery", heartbeats.COURIER: "courier", heartbeats.PORTER: "porter"}
# A running worker takes every task from Redis at once, so a queue this long means that it is down.
UNSERVED_FROM = 2000

log = logging.getLogger(__name__)


class TracedTask(Task):
    """A task that carries its request's id, tenant and time of queuing, and skips waiting duplicates."""

    def apply_async(self, *args: Any, headers: dict[str, Any] | None = None, **options: Any) -> Any:
        own: dict[str, Any] = {
            "request_id": logs.request_id(),
            "tenant": current_tenant.get(),
            "queued_at": time.time(),
        }
        return super().apply_async(*args, **options, headers=(headers or {}) | own)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Run the task in a log context, unless a duplicate has started. In a worker, only log an error."""
        if not deduplication.claim_run(self.request):
            return None
        request_id = self.request.get("request_id") or logs.request_id()
        with logs.context(request_id=request_id, object_id=find_id(str(args)), task=self.name):
            try:
                return self.run(*args, **kwargs)
            except Exception:
                if self.request.called_directly:
                    raise
                log.exception("The task failed")  # Logged here, so that the line has the context's ids.
                return None


def report_forever(process: str) -> None:
    """Renew the worker's heartbeat and report its queue lag every second, for ever.

    A worker takes every task from Redis at once, so only it knows which are waiting for a thread.
    """
    from celery.worker import state  # Not a public API, so tests/kimo/test_private_apis.py pins it.

    while True:
        heartbeats.beat(process)
        waiting = [each.request_dict for each in list(state.requests.values()) if not each.time_start]
        if lag_s := max(map(_waited_s, waiting), default=0):
            report(QUEUES[process], lag_s)
        time.sleep(1)


def is_unserved(process: str) -> bool:
    """Return whether tasks are piling up in Redis for that process."""
    length = best_effort.run_pipeline(lambda redis: redis.llen(QUEUES[process]))
    return bool(length and length[0] >= UNSERVED_FROM)


def report(queue: str, lag_s: float) -> None:
    """Record a worker's current lag in Redis, and drop the reports that are older than a heartbeat."""
    name, now = _reports_key(queue), time.time()
    best_effort.run_pipeline(
        lambda redis: (
            redis.zadd(name, {str(lag_s): now}),
            redis.zremrangebyscore(name, 0, now - heartbeats.LIFETIME_S),
        )
    )


def lag_s(queue: str) -> float:
    """Return the seconds that the queue's oldest task has been waiting, in Redis or in any worker."""
    client = redis.client()
    reported: Any = client.zrangebyscore(_reports_key(queue), time.time() - heartbeats.LIFETIME_S, "inf")
    oldest = client.lindex(queue, -1)
    return max([_waited_s(json.loads(oldest)["headers"]) if oldest else 0, *map(float, reported)])


def _waited_s(headers: dict[str, Any]) -> float:
    """Return the seconds since the task with these headers was queued, or 0 if they do not say."""
    return max(time.time() - queued_at, 0) if (queued_at := headers.get("queued_at")) else 0


def _reports_key(queue: str) -> str:
    return f"kimo:lag:{queue}"
