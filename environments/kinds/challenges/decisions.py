"""Decides an instance's next step from its row, its pod and the time. Expiry is in `deadlines`."""

from datetime import datetime, timedelta
from enum import Enum, auto

from environments.controller.pod_actions import CRASH_LOOP_LIMIT, start_timeout
from environments.kinds.challenges.models import Instance
from environments.runtime.pod import Pod

# A requested restart makes an instance unhealthy only if it takes this long.
RESTART_GRACE = timedelta(seconds=15)
# A pod that is ready only for moments between crashes still counts as crashing, until it is ready this long.
STEADY_AFTER = timedelta(seconds=10)
State = Instance.State


class InstanceStep(Enum):
    ROUTE = auto()
    RUN = auto()
    MARK_UNHEALTHY = auto()
    RECOVER = auto()
    FAIL = auto()
    TIME_OUT = auto()


def next_step(instance: Instance, pod: Pod | None, now: datetime) -> InstanceStep:
    """Return the next step for an instance that should have a pod, given its current pod, if any."""
    if pod and pod.serving:
        if instance.state == State.CREATING:
            return InstanceStep.RUN
        return InstanceStep.RECOVER if instance.state == State.UNHEALTHY else InstanceStep.ROUTE
    since = instance.crashing_since
    if pod and pod.crash_looping and since and now - since >= CRASH_LOOP_LIMIT:
        return InstanceStep.FAIL
    if instance.state == State.CREATING:
        if pod and pod.cannot_start:
            return InstanceStep.FAIL
        is_late = now - instance.changed_at > start_timeout()
        return InstanceStep.TIME_OUT if is_late else InstanceStep.ROUTE
    is_in_grace = instance.restarting and now - instance.health_changed_at < RESTART_GRACE
    if instance.state != State.RUNNING or (is_in_grace and not (pod and pod.has_problem)):
        return InstanceStep.ROUTE
    return InstanceStep.MARK_UNHEALTHY


def crashing_since(instance: Instance, pod: Pod | None, now: datetime) -> datetime | None:
    """Return when the instance's crash loop began, or None if there was none or the pod is steady again."""
    if pod and pod.crash_looping:
        return instance.crashing_since or now
    is_steady = pod and pod.serving and instance.pod_ip and now - instance.health_changed_at > STEADY_AFTER
    return None if is_steady else instance.crashing_since
