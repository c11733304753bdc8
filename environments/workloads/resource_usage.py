"""The CPU, memory and disk that each workload has used in the last hour. Only Redis holds these figures."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import Any

import msgspec
from django.utils import timezone
from redis import RedisError
from redis.client import Pipeline

from environments.workloads import sizes
from environments.workloads.models import Workload
from kimo.core import best_effort, redis
from kimo.core.errors import Unavailable

# The number in the key is the version of the entries' format.
KEY_PREFIX = "kimo:resources:1:"
HISTORY = timedelta(hours=1)
# An hour of samples that come every 5 s.
MAX_SAMPLES = 720
# An older sample says nothing about the present: the pod is gone, or its meter is silent.
CURRENT_FOR = timedelta(seconds=30)


@dataclass(frozen=True)
class ResourceLimits:
    """What a workload's tier allows. Each service of its template adds the tier's CPU and memory again."""

    cpu: float
    """In cores."""
    memory_bytes: int
    disk_bytes: int


@dataclass(frozen=True)
class ResourceSample:
    """What a workload's pod used at one time. A figure is None if its node could not tell."""

    at: datetime
    cpu: float | None
    """In cores, averaged over the seconds before `at`."""
    memory_bytes: int | None
    disk_bytes: int | None


@dataclass(frozen=True)
class ResourceHistory:
    limits: ResourceLimits
    samples: list[ResourceSample]
    """Oldest first, about 5 s apart. There are none for the times at which the workload had no pod."""

    @property
    def latest(self) -> ResourceSample | None:
        """Return the newest sample, or None if there is none or it is too old to describe the present."""
        return self.samples[-1] if self.samples and _is_current(self.samples[-1]) else None


def get_limits(workload: Workload) -> ResourceLimits:
    """Return the limits of the tier that the workload runs at."""
    cpu, memory_mib, disk_mib = sizes.get_pod_limits(workload.running_template_id, workload.own_tier)
    return ResourceLimits(cpu, memory_mib * 2**20, disk_mib * 2**20)


def read_history(workload: Workload) -> ResourceHistory:
    """Return the workload's limits and its samples of the last hour. Raises Unavailable if Redis is down."""
    (entries,) = _read(lambda pipeline: pipeline.lrange(KEY_PREFIX + workload.pk, 0, -1))
    since = timezone.now() - HISTORY
    return ResourceHistory(get_limits(workload), [each for each in map(_decode, entries) if each.at > since])


def read_latest(workload_ids: Sequence[str]) -> dict[str, ResourceSample]:
    """Return the current sample of each workload that has one, by id. Raises Unavailable if Redis is down."""
    entries = _read(lambda pipeline: [pipeline.lindex(KEY_PREFIX + each, -1) for each in workload_ids])
    samples = {key: _decode(entry) for key, entry in zip(workload_ids, entries, strict=True) if entry}
    return {key: sample for key, sample in samples.items() if _is_current(sample)}


def append_samples(samples: Mapping[str, ResourceSample]) -> None:
    """Add a sample to the history of each workload, given by its id. If Redis is down, they are dropped."""

    def append(pipeline: Pipeline) -> None:
        for workload_id, sample in samples.items():
            key = KEY_PREFIX + workload_id
            pipeline.rpush(key, _encode(sample))
            pipeline.ltrim(key, -MAX_SAMPLES, -1)
            pipeline.expire(key, HISTORY)

    best_effort.run_pipeline(append)


def _read(commands: Callable[[Pipeline], object]) -> list[Any]:
    """Run what `commands` adds to a pipeline, and return the replies. Raises Unavailable."""
    try:
        with redis.client().pipeline(transaction=False) as pipeline:
            commands(pipeline)
            return pipeline.execute()
    except RedisError:
        raise Unavailable("Resource usage cannot be read, because Redis cannot be reached.") from None


def _is_current(sample: ResourceSample) -> bool:
    return timezone.now() - sample.at < CURRENT_FOR


def _encode(sample: ResourceSample) -> bytes:
    """Return the sample as it is stored: a JSON array of its time in whole seconds and its three figures."""
    cpu = None if sample.cpu is None else round(sample.cpu, 3)
    return msgspec.json.encode([int(sample.at.timestamp()), cpu, sample.memory_bytes, sample.disk_bytes])


def _decode(entry: str) -> ResourceSample:
    seconds, cpu, memory_bytes, disk_bytes = msgspec.json.decode(entry)
    return ResourceSample(datetime.fromtimestamp(seconds, UTC), cpu, memory_bytes, disk_bytes)
