"""Tests of what `helper_pods` asks of the runtime, and what it reports, for each state of a helper pod."""

from datetime import UTC, datetime, timedelta

import pytest
import time_machine
from msgspec.structs import replace

from environments.controller import helper_pods
from environments.controller.helper_pods import RETRY_FAILED_AFTER, Status
from environments.runtime import current
from environments.runtime.pod import Phase, Pod
from environments.runtime.spec import Owner, PodRef, PodSpec
from environments.runtime.storage import HELPER_LIMITS
from environments.runtime.workloads import RuntimeUnavailable, SpecRejected

NOW = datetime(2030, 1, 1, tzinfo=UTC)
LONG_AGO = NOW - timedelta(days=1)
REF = PodRef(Owner("session", "ses-a", "prj-a"), "remove", generation=2)
SPEC = PodSpec(ref=REF, image="helper", command=("true",), limits=HELPER_LIMITS)

PENDING = Pod(ref=REF, uid="helper", created_at=NOW)
RUNNING = replace(PENDING, phase=Phase.RUNNING, ip="10.0.0.5", ready=True)
SUCCEEDED = replace(PENDING, phase=Phase.SUCCEEDED, reason="Completed", exit_code=0)
FAILED = replace(PENDING, phase=Phase.FAILED, reason="Error", exit_code=1)
EVICTED = replace(PENDING, phase=Phase.FAILED, reason="Evicted", message="The node was low on memory")
NO_IMAGE = replace(PENDING, reason="ErrImagePull", message="not found")
FAILED_LONG_AGO = replace(FAILED, created_at=LONG_AGO)
NO_IMAGE_LONG_AGO = replace(NO_IMAGE, created_at=LONG_AGO)
UNSCHEDULABLE = replace(PENDING, reason="Unschedulable")
OUTDATED = replace(SUCCEEDED, ref=replace(REF, generation=1), uid="outdated")
OTHER_ROLE = replace(RUNNING, ref=replace(REF, role="files"), uid="other")


class FakeRuntime:
    """Records the calls that would change something. `create` raises `create_error`, if that is set."""

    def __init__(self):
        self.calls, self.create_error = [], None

    def create(self, spec):
        if self.create_error:
            raise self.create_error
        self.calls.append(f"create {spec.ref.role}")

    def delete(self, pod, *, force=False):
        self.calls.append(f"{'force-delete' if force else 'delete'} {pod.uid}")

    def release(self, ref):
        self.calls.append(f"release {ref.role}")

    def logs(self, pod, lines, service=""):
        return "No space left\n"


@pytest.fixture
def fake(monkeypatch):
    runtime = FakeRuntime()
    monkeypatch.setattr(current, "workloads", lambda: runtime)
    with time_machine.travel(NOW, tick=False):
        yield runtime


def table(names, rows):
    """Parametrize a test with the values of `rows`, and use its keys as the ids."""
    return pytest.mark.parametrize(names, rows.values(), ids=list(rows))


def aged(pod, age):
    return replace(pod, created_at=NOW - age)


def terminating(pod, since=NOW):
    return replace(pod, terminating_since=since)


@table(
    ("pod", "status", "has_pod", "calls"),
    {
        "pending": (PENDING, Status.PENDING, True, []),
        "running": (RUNNING, Status.PENDING, True, []),
        "succeeded": (SUCCEEDED, Status.SUCCEEDED, True, []),
        "succeeded-long-ago-is-kept": (replace(SUCCEEDED, created_at=LONG_AGO), Status.SUCCEEDED, True, []),
        "failed": (FAILED, Status.FAILED, True, []),
        "failed-is-kept-for-a-while": (aged(FAILED, RETRY_FAILED_AFTER), Status.FAILED, True, []),
        "failed-is-then-deleted": (FAILED_LONG_AGO, Status.FAILED, True, ["delete helper"]),
        "missing-image": (NO_IMAGE, Status.FAILED, True, []),
        "missing-image-retried": (NO_IMAGE_LONG_AGO, Status.FAILED, True, ["delete helper"]),
        "transient-pull-error": (replace(NO_IMAGE, message="i/o timeout"), Status.PENDING, True, []),
        "evicted-before-failed": (EVICTED, Status.PENDING, False, []),
        "evicted-6-s-old": (aged(EVICTED, timedelta(seconds=6)), Status.PENDING, False, ["delete helper"]),
        "evicted-for-own-limit": (replace(EVICTED, over_limit=True), Status.FAILED, True, []),
        "terminating": (terminating(RUNNING), Status.PENDING, False, []),
        "terminating-before-succeeded": (terminating(SUCCEEDED), Status.PENDING, False, []),
        "terminating-before-failed": (terminating(FAILED), Status.PENDING, False, []),
        "stuck-terminating": (terminating(RUNNING, LONG_AGO), Status.PENDING, False, ["force-delete helper"]),
    },
)
def test_check(fake, pod, status, has_pod, calls):
    result = helper_pods.check(pod)
    assert (result.status, result.pod, fake.calls) == (status, pod if has_pod else None, calls)
    assert result.reason == pod.describe_status()


@table(
    ("pods", "create_error", "status", "pod", "calls"),
    {
        "no-pods": ([], None, Status.PENDING, None, ["create remove"]),
        "other-role-is-left-alone": ([OTHER_ROLE], None, Status.PENDING, None, ["create remove"]),
        "running": ([OTHER_ROLE, RUNNING], None, Status.PENDING, RUNNING, []),
        "succeeded": ([SUCCEEDED], None, Status.SUCCEEDED, SUCCEEDED, []),
        "failed": ([FAILED], None, Status.FAILED, FAILED, []),
        "generation-before-success": ([OUTDATED], None, Status.PENDING, None, ["delete outdated"]),
        "outdated-and-terminating": ([terminating(OUTDATED)], None, Status.PENDING, None, []),
        "rejected": ([], SpecRejected("The image is not allowed."), Status.FAILED, None, []),
        "existing-before-rejected": ([RUNNING], SpecRejected("Too late."), Status.PENDING, RUNNING, []),
    },
)
def test_run(fake, pods, create_error, status, pod, calls):
    fake.create_error = create_error
    result = helper_pods.run(SPEC, pods)
    assert (result.status, result.pod, fake.calls) == (status, pod, calls)


def test_run_reports_a_rejection_but_raises_an_outage(fake):
    fake.create_error = SpecRejected("The image is not allowed.")
    assert helper_pods.run(SPEC, []).message == "The image is not allowed"
    fake.create_error = RuntimeUnavailable("It does not answer.")
    with pytest.raises(RuntimeUnavailable):
        helper_pods.run(SPEC, [])


@table(
    ("spec", "pods", "pod", "calls"),
    {
        "keeps-its-own": (SPEC, [OTHER_ROLE, RUNNING], RUNNING, ["release files", "delete other"]),
        "deletes-first": (SPEC, [OTHER_ROLE], None, ["release files", "delete other", "create remove"]),
        "no-spec-deletes-all": (None, [RUNNING], None, ["release remove", "delete helper"]),
        "no-spec-and-no-pods": (None, [], None, []),
    },
)
def test_run_only(fake, spec, pods, pod, calls):
    result = helper_pods.run_only(spec, pods)
    assert (result.status, result.pod, fake.calls) == (Status.PENDING, pod, calls)


@table(
    ("pod", "is_blocked", "message"),
    {
        "routine-start": (PENDING, False, "The pod is being set up"),
        "no-node": (UNSCHEDULABLE, True, "No node can take the pod (Unschedulable)"),
        "exited-before-its-phase-says-so": (
            replace(PENDING, phase=Phase.RUNNING, reason="Completed", exit_code=0),
            False,
            "The command exited with code 0",
        ),
        "failed-with-logs": (FAILED, False, "The command exited with code 1. No space left"),
        "failed-before-running": (NO_IMAGE, False, "The image cannot be pulled (ErrImagePull: not found)"),
        "lost-by-its-node": (EVICTED, False, "The pod was evicted (The node was low on memory)"),
    },
)
def test_a_result_has_a_message_and_tells_whether_it_is_blocked(fake, pod, is_blocked, message):
    result = helper_pods.check(pod)
    assert (result.is_blocked, result.message) == (is_blocked, message)
