"""Decides an environment's next step from its row, its pod and the time, with no side effects."""

from datetime import datetime, timedelta
from enum import Enum, auto

from environments.controller.pod_actions import CRASH_LOOP_LIMIT, REPLACE_ENDED_AFTER, start_timeout
from environments.kinds.workspaces.models import Environment
from environments.runtime.pod import Pod


class EnvironmentStep(Enum):
    NOTHING = auto()
    WAIT = auto()
    ACTIVATE = auto()
    FAIL = auto()
    STOP_AND_FAIL = auto()
    GIVE_UP = auto()
    REPLACE = auto()
    ROUTE = auto()
    RECOVER = auto()
    MOVE = auto()
    SUSPEND_IDLE = auto()
    SUSPEND_HALTED = auto()


def next_step(
    environment: Environment, pod: Pod | None, *, in_use: bool, must_move: bool, now: datetime
) -> EnvironmentStep:
    """Return what the reconciler should do next, given the pod of the current generation, if there is one.

    `in_use` means that a timer or some work keeps it awake, and `must_move` that the pod's node is draining.
    """
    if not environment.needs_pod:
        return EnvironmentStep.NOTHING
    if environment.project.halt_reason:
        return EnvironmentStep.SUSPEND_HALTED
    if environment.state == Environment.State.STARTING:
        return EnvironmentStep.REPLACE if must_move else _starting_step(environment, pod, in_use, now)
    if pod and pod.over_limit:  # Another pod would go on writing to the same workspace.
        return EnvironmentStep.STOP_AND_FAIL
    if not in_use:
        return EnvironmentStep.SUSPEND_IDLE
    if must_move:
        return EnvironmentStep.MOVE
    return (
        EnvironmentStep.RECOVER
        if pod is None or pod.ended_or_terminating or pod.crash_looping
        else EnvironmentStep.ROUTE
    )


def next_problem(environment: Environment, pod: Pod | None, step: EnvironmentStep) -> str:
    """Return what the environment's `problem` should be, given its pod and the step that it takes next."""
    if step == EnvironmentStep.NOTHING:
        return environment.problem
    if pod and pod.serving:
        return ""
    if pod and _has_crashed(pod):
        return pod.describe_status()
    is_abandoned_start = (
        step == EnvironmentStep.SUSPEND_IDLE and environment.state == Environment.State.STARTING
    )
    # The replacement of a lost pod is dropped as soon as it is idle, however well its start is going.
    if is_abandoned_start and not environment.recovering and not environment.problem:
        return f"It did not become ready. {pod.describe_status() if pod else environment.reason}"
    return environment.problem


def _has_crashed(pod: Pod) -> bool:
    """Return whether a command of the pod has ended by itself, and not because Kimo or its node ended it."""
    has_exited = pod.crash_looping or pod.ended or pod.exit_code is not None
    return has_exited and not (pod.ready or pod.terminating_since or pod.failed_by_node)


def never_ready_limit() -> timedelta:
    """Return how long a start may last while it is in use. It is free, so traffic must not keep it going."""
    return 3 * start_timeout()


def _starting_step(environment: Environment, pod: Pod | None, in_use: bool, now: datetime) -> EnvironmentStep:
    """Return whether to activate, fail or suspend a starting environment, replace its pod, or wait."""
    if environment.recovering and not in_use:
        return EnvironmentStep.SUSPEND_IDLE
    if pod and pod.serving:
        return EnvironmentStep.ACTIVATE
    if pod and (pod.cannot_start or pod.over_limit):
        return EnvironmentStep.FAIL
    # A start that is going well may outlast the timers, which then count from when it is ready.
    is_late = now - environment.changed_at > start_timeout()
    if not in_use and (is_late or environment.last_logs or (pod and pod.has_problem)):
        return EnvironmentStep.SUSPEND_IDLE
    if pod and not pod.terminating_since:
        is_updating = environment.last_update and environment.last_update.is_transitional
        has_run = pod.is_running or pod.restarts or pod.ended or pod.unknown_volumes
        if has_run and not is_updating and now - environment.changed_at > never_ready_limit():
            return EnvironmentStep.GIVE_UP
        if pod.unknown_volumes:
            return EnvironmentStep.REPLACE
        age = now - pod.created_at
        if (pod.crash_looping and age > CRASH_LOOP_LIMIT) or (pod.ended and age > REPLACE_ENDED_AFTER):
            return EnvironmentStep.REPLACE
    return EnvironmentStep.WAIT
