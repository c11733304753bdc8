"""Tests of an environment's next step for each state, pod and time. No database is used."""

from datetime import UTC, datetime, timedelta

import pytest

from environments.controller.pod_actions import CRASH_LOOP_LIMIT, REPLACE_ENDED_AFTER
from environments.kinds.workspaces.decisions import EnvironmentStep, next_step
from environments.kinds.workspaces.models import Environment
from environments.runtime.pod import Phase, Pod
from environments.runtime.spec import Owner, PodRef
from projects.models import Project

NOW = datetime(2030, 1, 1, tzinfo=UTC)
SECOND = timedelta(seconds=1)
START_DEADLINE = timedelta(minutes=10)

# Each of these dicts holds the fields of a pod.
PENDING = {"phase": Phase.PENDING}
UNREADY = {"phase": Phase.RUNNING, "ip": "127.0.0.1"}
SERVING = UNREADY | {"ready": True}
CRASHING = UNREADY | {"reason": "CrashLoopBackOff", "restarts": 3}
LONG_CRASHING = CRASHING | {"created_at": NOW - CRASH_LOOP_LIMIT - SECOND}
ENDED = {"phase": Phase.FAILED}
LONG_ENDED = ENDED | {"created_at": NOW - REPLACE_ENDED_AFTER - SECOND}
OVER_LIMIT = ENDED | {"reason": "Evicted", "over_limit": True}
NO_IMAGE = {"reason": "ErrImagePull", "message": "not found"}
UNSCHEDULABLE = {"reason": "Unschedulable"}
TERMINATING = {"terminating_since": NOW}

LATE = NOW - START_DEADLINE - SECOND


def case(name, state, pod, step, *, in_use=True, must_move=False, project="enabled", **columns):
    environment = Environment(state=state, project=Project(state=project), **{"changed_at": NOW} | columns)
    if pod is not None:
        pod = Pod(ref=PodRef(Owner("environment", "env-1", "")), uid="1", **{"created_at": NOW} | pod)
    return pytest.param(environment, pod, in_use, must_move, EnvironmentStep[step], id=f"{state}: {name}")


@pytest.mark.parametrize(
    ("environment", "pod", "in_use", "must_move", "step"),
    [
        case("no pod", "suspended", None, "NOTHING"),
        case("leftover pod", "failed", SERVING, "NOTHING"),
        case("leftover pod", "deleted", SERVING, "NOTHING"),
        case("state before halt", "suspended", None, "NOTHING", project="disabled"),
        # The project is halted in these cases.
        case("halt before ready", "starting", SERVING, "SUSPEND_HALTED", project="disabled"),
        case("halt before drain", "starting", PENDING, "SUSPEND_HALTED", project="disabled", must_move=True),
        case("halt before limit", "active", OVER_LIMIT, "SUSPEND_HALTED", project="disabled"),
        case("halt before idle", "active", SERVING, "SUSPEND_HALTED", project="disabled", in_use=False),
        # The cases for `starting` follow the order in which the branches are tried.
        case("drain before ready", "starting", SERVING, "REPLACE", must_move=True),
        case("drain first", "starting", PENDING, "REPLACE", must_move=True, recovering=True, in_use=False),
        case("idle recovery first", "starting", SERVING, "SUSPEND_IDLE", recovering=True, in_use=False),
        case("recovery in use", "starting", SERVING, "ACTIVATE", recovering=True),
        case("ready", "starting", SERVING, "ACTIVATE"),
        case("ready before limit", "starting", SERVING | {"over_limit": True}, "ACTIVATE"),
        case("ready before idle and late", "starting", SERVING, "ACTIVATE", in_use=False, changed_at=LATE),
        case("missing image", "starting", NO_IMAGE, "FAIL"),
        case("over a limit", "starting", OVER_LIMIT, "FAIL"),
        case("failure before idle", "starting", NO_IMAGE, "FAIL", in_use=False),
        case("failure before replacement", "starting", OVER_LIMIT | LONG_ENDED, "FAIL"),
        case("idle and late", "starting", None, "SUSPEND_IDLE", in_use=False, changed_at=LATE),
        case("idle after a crash", "starting", PENDING, "SUSPEND_IDLE", in_use=False, last_logs="Traceback"),
        case("idle and unschedulable", "starting", UNSCHEDULABLE, "SUSPEND_IDLE", in_use=False),
        case("idle before replacement", "starting", LONG_CRASHING, "SUSPEND_IDLE", in_use=False),
        case("long crash loop", "starting", LONG_CRASHING, "REPLACE"),
        case("ended a while ago", "starting", LONG_ENDED, "REPLACE"),
        case("no pod yet", "starting", None, "WAIT"),
        case("not ready yet", "starting", UNREADY, "WAIT"),
        case("idle but going well", "starting", PENDING, "WAIT", in_use=False),
        case("idle at the deadline", "starting", PENDING, "WAIT", in_use=False, changed_at=LATE + SECOND),
        case("late but in use", "starting", UNSCHEDULABLE, "WAIT", changed_at=LATE, last_logs="Traceback"),
        case("transient pull error", "starting", NO_IMAGE | {"message": "i/o timeout"}, "WAIT"),
        case("loop at its limit", "starting", CRASHING | {"created_at": NOW - CRASH_LOOP_LIMIT}, "WAIT"),
        case("ended at its limit", "starting", ENDED | {"created_at": NOW - REPLACE_ENDED_AFTER}, "WAIT"),
        case("old but not crashing", "starting", UNREADY | {"created_at": LATE}, "WAIT"),
        case("already being replaced", "starting", LONG_CRASHING | TERMINATING, "WAIT"),
        # The cases for `active` follow the order in which the branches are tried.
        case("over a limit", "active", OVER_LIMIT, "STOP_AND_FAIL"),
        case("limit comes first", "active", OVER_LIMIT, "STOP_AND_FAIL", in_use=False, must_move=True),
        case("idle", "active", SERVING, "SUSPEND_IDLE", in_use=False),
        case("idle before drain", "active", SERVING, "SUSPEND_IDLE", in_use=False, must_move=True),
        case("idle before recovery", "active", None, "SUSPEND_IDLE", in_use=False),
        case("drain", "active", SERVING, "MOVE", must_move=True),
        case("drain before recovery", "active", CRASHING, "MOVE", must_move=True),
        case("pod lost", "active", None, "RECOVER"),
        case("pod ended", "active", ENDED, "RECOVER"),
        case("pod terminating", "active", SERVING | TERMINATING, "RECOVER"),
        case("crash loop", "active", CRASHING, "RECOVER"),
        case("serving", "active", SERVING, "ROUTE"),
        case("failing its readiness check", "active", UNREADY, "ROUTE"),
    ],
)
def test_next_step(settings, environment, pod, in_use, must_move, step):
    settings.START_DEADLINE_S = START_DEADLINE.total_seconds()
    assert next_step(environment, pod, in_use=in_use, must_move=must_move, now=NOW) == step
