"""Tests of the pure functions that decide a session's next step. No row is saved."""

import re
from datetime import UTC, datetime, timedelta

import pytest
from msgspec.structs import replace

from environments.kinds.sandboxes import decisions
from environments.kinds.sandboxes.decisions import NODE_PROBLEM_GRACE, SessionStep
from environments.kinds.sandboxes.models import Cause, Reason, Session
from environments.nodes.models import Node
from environments.runtime.pod import Phase, Pod
from environments.runtime.spec import FILE_SERVER

NOW = datetime(2030, 1, 1, tzinfo=UTC)
IP = "10.0.0.5"


def session_in(state):
    return Session(id="ses-a", project_id="prj-a", state=state, pod_ip=IP, created_at=NOW)


REF = session_in("running").ref
PENDING = Pod(ref=REF, uid="uid-a", created_at=NOW)
GATED = replace(PENDING, reason="SchedulingGated")
UNSCHEDULABLE = replace(PENDING, reason="Unschedulable")
UNREADY = replace(PENDING, phase=Phase.RUNNING, ip=IP)
SERVING = replace(UNREADY, ready=True)
FROZEN = replace(SERVING, frozen=True)
TERMINATING = replace(SERVING, terminating_since=NOW)
FAILED = replace(UNREADY, phase=Phase.FAILED)
CRASHED = replace(FAILED, reason="Error", exit_code=1)
OUT_OF_MEMORY = replace(FAILED, reason="OOMKilled", exit_code=137, out_of_memory=True)
EVICTED = replace(FAILED, reason="Evicted", message="The node was low on memory")
OUT_OF_DISK = replace(EVICTED, message="Pod ephemeral local storage usage exceeds the total limit")
OVER_LIMIT = replace(EVICTED, over_limit=True, message="It ran too many processes")
OOM_NOT_ENDED = replace(UNREADY, out_of_memory=True)
GATED_DELETED = replace(GATED, terminating_since=NOW)
GATED_SERVING = replace(GATED, ready=True, ip=IP)
INIT_ERROR_DELETED = replace(TERMINATING, init_error="No space")
INIT_ERROR_OOM = replace(OUT_OF_MEMORY, init_error="No space")
COMPLETED = replace(UNREADY, phase=Phase.SUCCEEDED, reason="Completed", exit_code=0)
SLOW_REGISTRY = replace(PENDING, reason="ErrImagePull", message="i/o timeout")

HEALTHY_NODE = Node(name="node-1")
CORDONED_NODE = Node(name="node-1", closed=True)
SILENT_NODE = Node(name="node-1", problem="It does not answer.")
SILENT_CORDONED_NODE = Node(name="node-1", problem="It does not answer.", closed=True)


def table(names, rows):
    """Parametrize a test with the values of `rows`, and use its keys as the ids."""
    return pytest.mark.parametrize(names, rows.values(), ids=list(rows))


@table(
    ("state", "pod", "node", "is_node_down", "step", "reason"),
    {
        "stopping": ("stopping", SERVING, None, False, SessionStep.TEAR_DOWN, None),
        "stopped": ("stopped", None, None, False, SessionStep.TEAR_DOWN, None),
        "expired": ("expired", SERVING, None, False, SessionStep.TEAR_DOWN, None),
        "ended-before-lost-pod": ("failed", CRASHED, None, False, SessionStep.TEAR_DOWN, None),
        "ended-before-down-node": ("stopping", SERVING, SILENT_NODE, True, SessionStep.TEAR_DOWN, None),
        "pending-without-pod": ("pending", None, None, False, SessionStep.CREATE_POD, None),
        "provisioning-without-pod": ("provisioning", None, None, False, SessionStep.CREATE_POD, None),
        "create-before-down-node": ("provisioning", None, SILENT_NODE, True, SessionStep.CREATE_POD, None),
        "running-without-pod": ("running", None, None, False, SessionStep.END, Reason.HOST_FAILURE),
        "drained-away": ("paused", None, CORDONED_NODE, False, SessionStep.END, Reason.HOST_MAINTENANCE),
        "crash-at-start": ("provisioning", CRASHED, None, False, SessionStep.END, Reason.GUEST_PANIC),
        "oom-in-capture": ("snapshotting", OUT_OF_MEMORY, None, False, SessionStep.END, Reason.OOM),
        "lost-pod-before-down": ("running", OOM_NOT_ENDED, SILENT_NODE, True, SessionStep.END, Reason.OOM),
        "loss-before-ungate": (
            "pending",
            GATED_DELETED,
            None,
            False,
            SessionStep.END,
            Reason.HOST_MAINTENANCE,
        ),
        "down-before-route": ("running", SERVING, SILENT_NODE, True, SessionStep.END, Reason.HOST_FAILURE),
        "down-before-start": ("pending", SERVING, SILENT_NODE, True, SessionStep.END, Reason.HOST_FAILURE),
        "down-before-ungate": ("pending", GATED, SILENT_NODE, True, SessionStep.END, Reason.HOST_FAILURE),
        "unconfirmed-node-problem": ("running", SERVING, SILENT_NODE, False, SessionStep.ROUTE, None),
        "down-but-node-unknown": ("running", SERVING, None, True, SessionStep.ROUTE, None),
        "running": ("running", SERVING, HEALTHY_NODE, False, SessionStep.ROUTE, None),
        "running-on-cordoned-node": ("running", SERVING, CORDONED_NODE, False, SessionStep.ROUTE, None),
        "running-but-unready": ("running", UNREADY, None, False, SessionStep.ROUTE, None),
        "paused": ("paused", FROZEN, None, False, SessionStep.ROUTE, None),
        "snapshotting": ("snapshotting", SERVING, None, False, SessionStep.ROUTE, None),
        "route-before-ungate": ("running", GATED, None, False, SessionStep.ROUTE, None),
        "gated": ("provisioning", GATED, None, False, SessionStep.UNGATE_POD, None),
        "ungate-before-start": ("provisioning", GATED_SERVING, None, False, SessionStep.UNGATE_POD, None),
        "serving": ("provisioning", SERVING, HEALTHY_NODE, False, SessionStep.START, None),
        "pod-pending": ("provisioning", PENDING, None, False, SessionStep.WAIT, None),
        "pod-unschedulable": ("provisioning", UNSCHEDULABLE, None, False, SessionStep.WAIT, None),
        "pod-unready": ("provisioning", UNREADY, None, False, SessionStep.WAIT, None),
        "pod-without-address": ("provisioning", replace(SERVING, ip=""), None, False, SessionStep.WAIT, None),
    },
)
def test_next_step(state, pod, node, is_node_down, step, reason):
    decision = decisions.next_step(session_in(state), pod, node, is_node_down=is_node_down)
    assert (decision.step, decision.cause.reason if decision.cause else None) == (step, reason)


@table(
    ("pod", "node", "reason", "detail"),
    {
        "missing-from-cordoned-node": (None, CORDONED_NODE, Reason.HOST_MAINTENANCE, "node-1, which is"),
        "missing-from-healthy-node": (None, HEALTHY_NODE, Reason.HOST_FAILURE, "Its pod is gone"),
        "missing-from-unknown-node": (None, None, Reason.HOST_FAILURE, "Its pod is gone"),
        "node-problem-before-cordon": (None, SILENT_CORDONED_NODE, Reason.HOST_FAILURE, "Its pod is gone"),
        "terminating-on-failed-node": (TERMINATING, SILENT_NODE, Reason.HOST_FAILURE, "node-1, has failed"),
        "failed-node-before-limit": (OVER_LIMIT, SILENT_NODE, Reason.HOST_FAILURE, "node-1, has failed"),
        "limit-before-eviction": (OVER_LIMIT, HEALTHY_NODE, Reason.POLICY_VIOLATION, "too many processes"),
        "limit-before-disk": (replace(OUT_OF_DISK, over_limit=True), None, Reason.POLICY_VIOLATION, "^Pod"),
        "disk-before-eviction": (OUT_OF_DISK, None, Reason.POLICY_VIOLATION, "more disk than its tier"),
        "evicted": (EVICTED, None, Reason.HOST_MAINTENANCE, "low on memory"),
        "deleted": (TERMINATING, HEALTHY_NODE, Reason.HOST_MAINTENANCE, "deleted from outside"),
        "deletion-before-init-error": (
            INIT_ERROR_DELETED,
            None,
            Reason.HOST_MAINTENANCE,
            "deleted from outside",
        ),
        "init-error": (replace(PENDING, init_error="No space"), None, Reason.HOST_FAILURE, "No space"),
        "init-error-before-memory": (INIT_ERROR_OOM, None, Reason.HOST_FAILURE, "No space"),
        "memory-before-crash": (OUT_OF_MEMORY, None, Reason.OOM, "Choose a larger tier"),
        "crash-before-ended": (CRASHED, None, Reason.GUEST_PANIC, "exited with code 1"),
        "clean-exit": (COMPLETED, None, Reason.GUEST_PANIC, "exited with code 0"),
        "missing-image": (replace(PENDING, reason="ErrImagePull"), None, Reason.GUEST_PANIC, "be pulled"),
        "node-full": (replace(FAILED, reason="OutOfcpu"), None, Reason.CAPACITY_UNAVAILABLE, "OutOfcpu"),
        "node-shut-down": (replace(FAILED, reason="Terminated"), None, Reason.HOST_FAILURE, "Terminated"),
        "serving": (SERVING, HEALTHY_NODE, None, None),
        "pending": (PENDING, None, None, None),
        "alive-on-silent-node": (SERVING, SILENT_NODE, None, None),
        "transient-pull-error": (SLOW_REGISTRY, None, None, None),
    },
)
def test_explain_pod_loss(pod, node, reason, detail):
    cause = decisions.explain_pod_loss(pod, node)
    if reason is None:
        assert cause is None
    else:
        assert cause.reason == reason
        assert re.search(detail, cause.detail)


@table(
    ("state", "pods", "expected"),
    {
        "serving": ("running", [SERVING], True),
        "unready": ("running", [UNREADY], True),
        "snapshotting": ("snapshotting", [SERVING], True),
        "paused-and-frozen": ("paused", [FROZEN], True),
        "paused-but-not-frozen": ("paused", [SERVING], False),
        "running-but-frozen": ("running", [FROZEN], False),
        "no-pod": ("running", [], False),
        "extra-helper": ("running", [SERVING, replace(SERVING, ref=replace(REF, role=FILE_SERVER))], False),
        "other-generation": ("running", [replace(SERVING, ref=replace(REF, generation=2))], False),
        "other-address": ("running", [replace(SERVING, ip="10.0.0.6")], False),
        "terminating": ("running", [TERMINATING], False),
        "ended": ("running", [FAILED], False),
        "command-exited": ("running", [replace(UNREADY, exit_code=0)], False),
    },
)
def test_is_converged(state, pods, expected):
    assert decisions.is_converged(session_in(state), pods) is expected


@table(
    ("node", "detail"),
    {
        "with-problem": (SILENT_NODE, "Its node, node-1, has failed. It does not answer"),
        "problem-without-full-stop": (
            Node(name="n", problem="NotReady"),
            "Its node, n, has failed. NotReady",
        ),
    },
)
def test_explain_node_failure(node, detail):
    assert decisions.explain_node_failure(node) == Cause(Reason.HOST_FAILURE, detail)


@table(
    ("since", "expected"),
    {
        "no-problem": (None, False),
        "new-problem": (NOW, False),
        "at-the-end-of-the-grace": (NOW - NODE_PROBLEM_GRACE, False),
        "past-the-grace": (NOW - NODE_PROBLEM_GRACE - timedelta(seconds=1), True),
    },
)
def test_has_lasting_problem(since, expected):
    assert decisions.has_lasting_problem(Node(problem_since=since), NOW) is expected


LATE = "It was not ready after 60 s. Still waiting"


@table(
    ("age_s", "pod", "expected"),
    {
        "in-time": (1, PENDING, None),
        "at-the-deadline": (60, PENDING, None),
        "in-time-before-unschedulable": (1, UNSCHEDULABLE, None),
        "late": (61, PENDING, Cause(Reason.PROVISION_TIMEOUT, LATE)),
        "late-without-pod": (61, None, Cause(Reason.PROVISION_TIMEOUT, LATE)),
        "late-and-unschedulable": (61, UNSCHEDULABLE, Cause(Reason.CAPACITY_UNAVAILABLE, LATE)),
    },
)
def test_check_start_deadline(settings, age_s, pod, expected):
    settings.START_DEADLINE_S = 60.0
    now = NOW + timedelta(seconds=age_s)
    assert decisions.check_start_deadline(session_in("provisioning"), pod, "Still waiting.", now) == expected
