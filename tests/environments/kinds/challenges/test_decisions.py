"""Tests of an instance's next step for each state, pod and time. No database is used."""

from datetime import UTC, datetime, timedelta

import pytest

from environments.controller.pod_actions import CRASH_LOOP_LIMIT
from environments.kinds.challenges import decisions
from environments.kinds.challenges.decisions import RESTART_GRACE, STEADY_AFTER, InstanceStep
from environments.kinds.challenges.models import Instance
from environments.runtime.pod import Phase, Pod
from environments.runtime.spec import Owner, PodRef

NOW = datetime(2030, 1, 1, tzinfo=UTC)
SECOND = timedelta(seconds=1)
START_DEADLINE = timedelta(minutes=10)
LATE = NOW - START_DEADLINE - SECOND
LONG_AGO = NOW - CRASH_LOOP_LIMIT
GRACE_AGO = NOW - RESTART_GRACE


def make_pod(**fields):
    return Pod(ref=PodRef(Owner("instance", "ins-1", "")), uid="1", created_at=NOW, **fields)


def make_instance(**columns):
    return Instance(**{"changed_at": NOW, "health_changed_at": NOW} | columns)


UNREADY = make_pod(phase=Phase.RUNNING, ip="127.0.0.1")
SERVING = make_pod(phase=Phase.RUNNING, ip="127.0.0.1", ready=True)
CRASHING = make_pod(phase=Phase.RUNNING, ip="127.0.0.1", reason="CrashLoopBackOff", restarts=3)
READY_IN_A_LOOP = make_pod(phase=Phase.RUNNING, ip="127.0.0.1", ready=True, reason="Error", restarts=3)
NO_IMAGE = make_pod(reason="ErrImagePull", message="not found")
SLOW_PULL = make_pod(reason="ErrImagePull", message="i/o timeout")


def case(name, state, pod, step, **columns):
    return pytest.param(make_instance(state=state, **columns), pod, InstanceStep[step], id=f"{state}: {name}")


@pytest.mark.parametrize(
    ("instance", "pod", "step"),
    [
        # A serving pod comes first.
        case("serving", "Creating", SERVING, "RUN"),
        case("serving", "Unhealthy", SERVING, "RECOVER"),
        case("serving", "Running", SERVING, "ROUTE"),
        case("serving", "Expiring", SERVING, "ROUTE"),
        case("serving before timeout", "Creating", SERVING, "RUN", changed_at=LATE),
        case("serving before crash loop", "Unhealthy", READY_IN_A_LOOP, "RECOVER", crashing_since=LONG_AGO),
        # Next comes a crash loop that has reached its limit, in any state.
        case("long crash loop", "Unhealthy", CRASHING, "FAIL", crashing_since=LONG_AGO),
        case("long crash loop", "Expiring", CRASHING, "FAIL", crashing_since=LONG_AGO),
        case("crash loop before unhealthy", "Running", CRASHING, "FAIL", crashing_since=LONG_AGO),
        case("loop before timeout", "Creating", CRASHING, "FAIL", crashing_since=LONG_AGO, changed_at=LATE),
        case("short crash loop", "Unhealthy", CRASHING, "ROUTE", crashing_since=LONG_AGO + SECOND),
        case("crash loop not recorded yet", "Unhealthy", CRASHING, "ROUTE"),
        case("no longer crashing", "Unhealthy", UNREADY, "ROUTE", crashing_since=LONG_AGO),
        case("crashed and has no pod", "Unhealthy", None, "ROUTE", crashing_since=LONG_AGO),
        # Next comes the first start.
        case("missing image", "Creating", NO_IMAGE, "FAIL"),
        case("missing image before timeout", "Creating", NO_IMAGE, "FAIL", changed_at=LATE),
        case("late and unready", "Creating", UNREADY, "TIME_OUT", changed_at=LATE),
        case("late with no pod", "Creating", None, "TIME_OUT", changed_at=LATE),
        case("at the deadline", "Creating", UNREADY, "ROUTE", changed_at=LATE + SECOND),
        case("no pod yet", "Creating", None, "ROUTE"),
        case("transient pull error", "Creating", SLOW_PULL, "ROUTE"),
        # Last comes the health of a started instance.
        case("unready", "Running", UNREADY, "MARK_UNHEALTHY"),
        case("pod lost", "Running", None, "MARK_UNHEALTHY"),
        case("missing image does not fail it", "Running", NO_IMAGE, "MARK_UNHEALTHY"),
        case("restart with no pod yet", "Running", None, "ROUTE", restarting=True),
        case("restart not ready yet", "Running", UNREADY, "ROUTE", restarting=True),
        case("restart crashes", "Running", CRASHING, "MARK_UNHEALTHY", restarting=True),
        case("slow restart", "Running", None, "MARK_UNHEALTHY", restarting=True, health_changed_at=GRACE_AGO),
        case("start deadline does not apply", "Unhealthy", UNREADY, "ROUTE", changed_at=LATE),
        case("unready", "Expiring", UNREADY, "ROUTE"),
    ],
)
def test_next_step(settings, instance, pod, step):
    settings.START_DEADLINE_S = START_DEADLINE.total_seconds()
    assert decisions.next_step(instance, pod, NOW) == step


@pytest.mark.parametrize(
    ("recorded", "pod", "pod_ip", "routed_for", "expected"),
    [
        pytest.param(None, CRASHING, "", SECOND, NOW, id="a loop begins"),
        pytest.param(LONG_AGO, CRASHING, "", SECOND, LONG_AGO, id="a loop goes on"),
        pytest.param(LONG_AGO, READY_IN_A_LOOP, "127.0.0.1", 2 * STEADY_AFTER, LONG_AGO, id="loop wins"),
        pytest.param(LONG_AGO, SERVING, "127.0.0.1", STEADY_AFTER + SECOND, None, id="steady again"),
        pytest.param(LONG_AGO, SERVING, "127.0.0.1", STEADY_AFTER, LONG_AGO, id="ready only briefly"),
        pytest.param(LONG_AGO, SERVING, "", 2 * STEADY_AFTER, LONG_AGO, id="not routed yet"),
        pytest.param(LONG_AGO, UNREADY, "127.0.0.1", 2 * STEADY_AFTER, LONG_AGO, id="unready"),
        pytest.param(LONG_AGO, None, "127.0.0.1", 2 * STEADY_AFTER, LONG_AGO, id="no pod"),
        pytest.param(None, UNREADY, "", SECOND, None, id="never crashed"),
    ],
)
def test_crashing_since(recorded, pod, pod_ip, routed_for, expected):
    instance = make_instance(crashing_since=recorded, pod_ip=pod_ip, health_changed_at=NOW - routed_for)
    assert decisions.crashing_since(instance, pod, NOW) == expected
