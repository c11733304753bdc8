"""State, pod and time in; the next step out."""

from datetime import datetime, timedelta
from enum import Enum, auto

from django.conf import settings

from environments.controller.pod_actions import CRASH_LOOP_LIMIT, REPLACE_ENDED_AFTER
from environments.kinds.workspaces.models import Environment
from environments.runtime.pod import Pod


class Step(Enum):
    NOTHING = auto()
    WAIT = auto()
    ACTIVATE = auto()
    FAIL = auto()
    STOP_AND_FAIL = auto()
    REPLACE = auto()
    ROUTE = auto()
    RECOVER = auto()
    MOVE = auto()
    SUSPEND_IDLE = auto()
    SUSPEND_HALTED = auto()


def next_step(
    environment: Environment, pod: Pod | None, *, wanted: bool, drained: bool, now: datetime
) -> Step:
    """`pod` is the one of the current generation, if it exists. `wanted` means that a timer is alive."""
    if not environment.needs_pod:
        return Step.NOTHING
    if environment.project.halt:
        return Step.SUSPEND_HALTED
    if environment.state == Environment.State.STARTING:
        return Step.REPLACE if drained else _while_starting(environment, pod, wanted, now)
    if pod and pod.over_limit:  # Another pod would go on writing to the same workspace.
        return Step.STOP_AND_FAIL
    if not wanted:
        return Step.SUSPEND_IDLE
    if drained:
        return Step.MOVE
    return Step.RECOVER if pod is None or pod.gone or pod.crash_looping else Step.ROUTE


def _while_starting(environment: Environment, pod: Pod | None, wanted: bool, now: datetime) -> Step:
    if environment.recovering and not wanted:
        return Step.SUSPEND_IDLE
    if pod and pod.serving:
        return Step.ACTIVATE
    if pod and (pod.hopeless or pod.over_limit):
        return Step.FAIL
    # A start that is going well may outlast the timers, which then count from when it is ready.
    is_late = now - environment.changed_at > timedelta(seconds=settings.START_DEADLINE_S)
    if not wanted and (is_late or environment.last_logs or (pod and pod.in_trouble)):
        return Step.SUSPEND_IDLE
    if pod and not pod.terminating_since:
        age = now - pod.created_at
        if (pod.crash_looping and age > CRASH_LOOP_LIMIT) or (pod.ended and age > REPLACE_ENDED_AFTER):
            return Step.REPLACE
    return Step.WAIT
