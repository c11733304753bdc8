"""An environment's `problem`: why its app last crashed or failed to start."""

import pytest

from environments.kinds.workspaces.decisions import EnvironmentStep, next_problem
from environments.kinds.workspaces.models import Environment
from environments.runtime.pod import Phase, Pod
from environments.runtime.spec import Owner, PodRef
from tests.environments.kinds.workspaces.test_decisions import NOW, SERVING, TERMINATING, UNREADY
from tests.support.runtimes import row_of

EXITED = UNREADY | {"reason": "Error", "exit_code": 3}
CRASH = "The command exited with code 3"
NEVER_READY = "It did not become ready. The command runs, but does not pass its readiness check"


@pytest.mark.parametrize(
    ("columns", "pod", "step", "expected"),
    [
        ({"state": "starting"}, EXITED, "WAIT", CRASH),
        ({"state": "active"}, EXITED, "SUSPEND_IDLE", CRASH),
        ({"state": "active", "problem": CRASH}, SERVING, "ROUTE", ""),
        ({"state": "starting", "problem": CRASH}, {}, "WAIT", CRASH),
        ({"state": "starting", "problem": CRASH}, UNREADY, "SUSPEND_IDLE", CRASH),
        ({"state": "starting"}, UNREADY, "WAIT", ""),
        ({"state": "starting"}, UNREADY, "SUSPEND_IDLE", NEVER_READY),
        ({"state": "starting", "recovering": True}, UNREADY, "SUSPEND_IDLE", ""),
        ({"state": "active"}, EXITED | TERMINATING, "RECOVER", ""),
        ({"state": "active"}, {"phase": Phase.FAILED, "reason": "NodeShutdown"}, "RECOVER", ""),
        ({"state": "suspended"}, EXITED, "NOTHING", ""),
    ],
)
def test_only_a_crash_or_a_start_that_is_given_up_is_a_problem(columns, pod, step, expected):
    pod = Pod(ref=PodRef(Owner("environment", "env-1", "")), uid="1", created_at=NOW, **pod)
    assert next_problem(Environment(**columns), pod, EnvironmentStep[step]) == expected


def test_a_crash_is_remembered_through_sleep_until_the_app_is_deployed_again(api, runtime):
    environment = api.environment({"command": "exit 3"})
    assert environment["problem"] is None
    runtime.reconcile_until(environment, lambda: environment["problem"])
    environment.do("suspend"), runtime.settle(environment, "suspended")
    assert (environment["reason"], environment["problem"][: len(CRASH)]) == ("Suspended on request", CRASH)
    assert environment.do("deploy", template=environment["template"])["problem"] is None


def test_a_failure_is_remembered_until_the_app_is_ready(active, runtime):
    row_of(active).stop_and_fail("Its workspace is too large", "test")
    assert active.do("retry")["problem"] == "Its workspace is too large"
    assert runtime.settle(active, "active")["problem"] is None
