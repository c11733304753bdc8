"""State, pod and time in; the next step out. Health only: time has its own arrows, in `clock`."""

from datetime import datetime, timedelta
from enum import Enum, auto

from django.conf import settings

from environments.controller.pod_actions import CRASH_LOOP_LIMIT
from environments.kinds.challenges.models import Instance
from environments.runtime.pod import Pod

# A restart that someone asked for is no illness, unless it drags on.
RESTART_PATIENCE = timedelta(seconds=15)
# A pod that is ready only for moments between crashes is still in its loop.
STEADY_AFTER = timedelta(seconds=10)
State = Instance.State


class Step(Enum):
    ROUTE = auto()
    RUN = auto()
    SICKEN = auto()
    RECOVER = auto()
    FAIL = auto()
    TIME_OUT = auto()


def next_step(instance: Instance, pod: Pod | None, now: datetime) -> Step:
    """For one that should have a pod. `pod` is the one of the current generation, if it exists."""
    if pod and pod.serving:
        return {State.CREATING: Step.RUN, State.UNHEALTHY: Step.RECOVER}.get(instance.state, Step.ROUTE)
    since = instance.crashing_since
    if pod and pod.crash_looping and since and now - since >= CRASH_LOOP_LIMIT:
        return Step.FAIL
    if instance.state == State.CREATING:
        if pod and pod.hopeless:
            return Step.FAIL
        is_late = now - instance.changed_at > timedelta(seconds=settings.START_DEADLINE_S)
        return Step.TIME_OUT if is_late else Step.ROUTE
    is_excused = (
        instance.restarting
        and now - instance.health_changed_at < RESTART_PATIENCE
        and not (pod and pod.in_trouble)
    )
    return Step.SICKEN if instance.state == State.RUNNING and not is_excused else Step.ROUTE


def crashing_since(instance: Instance, pod: Pod | None, now: datetime) -> datetime | None:
    if pod and pod.crash_looping:
        return instance.crashing_since or now
    is_steady = pod and pod.serving and instance.pod_ip and now - instance.health_changed_at > STEADY_AFTER
    return None if is_steady else instance.crashing_since
