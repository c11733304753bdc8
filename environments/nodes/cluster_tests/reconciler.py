"""Schedules the cluster tests, records their results, and removes their pods.

A run's pods belong to its `run_id`, which the row gives up in the update that ends the run. From then on they
are orphans, which the next reconcile or the sweep removes. So a late reconcile cannot touch a later run.
"""

import logging
from collections.abc import Collection
from datetime import timedelta

from django.conf import settings
from django.db.models import QuerySet
from django.utils import timezone

from environments.controller import pod_actions
from environments.nodes.cluster_tests import pods as specs
from environments.nodes.cluster_tests.steps import STEPS, Conclusion, Waiting
from environments.runtime import current
from environments.runtime.workloads import NeedsOperator
from kimo.core.models import ClusterTest, new_run_id
from kimo.core.scheduling.deadlines import REQUEUE_AFTER

REPEAT_AFTER, RETRY_AFTER = timedelta(hours=1), timedelta(minutes=1)

log = logging.getLogger(__name__)


def applicable_names() -> set[str]:
    """Return the names of the tests that this installation's settings call for."""
    if settings.RUNTIME != "kubernetes":
        return set()
    applies: dict[str, bool] = {
        ClusterTest.Name.CLAIM: current.has_shared_volume(),
        ClusterTest.Name.BUILDS: bool(settings.KUBERNETES["build_runtime_class"]),
    }
    return {name for name in STEPS if applies.get(name, True)}


def ensure_builds_test() -> ClusterTest:
    """Return the test of KIMO_BUILD_RUNTIME_CLASS. For a new class, it is due and has no result."""
    runtime_class = settings.KUBERNETES["build_runtime_class"]
    ClusterTest.objects.filter(name=ClusterTest.Name.BUILDS).exclude(runtime_class=runtime_class).delete()
    test = ClusterTest(name=ClusterTest.Name.BUILDS, runtime_class=runtime_class)
    ClusterTest.objects.bulk_create([test], ignore_conflicts=True)
    # A process with other settings may have replaced the row meanwhile, as during an upgrade.
    return ClusterTest.objects.filter(name=test.name, runtime_class=runtime_class).first() or test


def schedule(*, unless_newer_than: timedelta = timedelta()) -> None:
    """Have each test that applies to this installation run, unless it has just had a result."""
    if ClusterTest.Name.BUILDS in (names := applicable_names()):
        ensure_builds_test()
    tests, now = [ClusterTest(name=name) for name in names], timezone.now()
    ClusterTest.objects.bulk_create(tests, ignore_conflicts=True)
    ClusterTest.objects.exclude(concluded_at__gt=now - unless_newer_than).update(is_running=True, due_at=now)


def running_ids(run_ids: Collection[str]) -> set[str]:
    """Return those of the ids whose run has not ended."""
    return set(ClusterTest.objects.filter(run_id__in=run_ids).values_list("run_id", flat=True))


def reconcile(run_id: str, actor: str) -> None:
    """Take the run's next step, or remove its pods if it has ended."""
    row = ClusterTest.objects.filter(run_id=run_id)
    if test := row.first():
        step, due_at = _take_step(test), timezone.now() + REQUEUE_AFTER
        if isinstance(step, Conclusion):
            _end_run(test, row, step)
        elif row.update(is_running=True, due_at=due_at, obstacle=step.obstacle or test.obstacle):
            return
    may_have_builder = test is None or test.name == ClusterTest.Name.BUILDS
    pod_actions.delete_and_release(*current.workloads().list(run_id, builders=may_have_builder))
    if test and may_have_builder:  # A rejected pod leaves its policy in the builders' namespace.
        current.workloads().release(specs.builder(run_id).ref)
    pod_actions.release_helpers(run_id)


def _take_step(test: ClusterTest) -> Conclusion | Waiting:
    try:
        pods = current.workloads().list(test.run_id, builders=test.name == ClusterTest.Name.BUILDS)
        return STEPS[test.name](test, pods)
    except NeedsOperator as error:
        return Waiting(error.message.rstrip("."))


def _end_run(test: ClusterTest, row: QuerySet[ClusterTest], conclusion: Conclusion) -> None:
    """Record the conclusion and schedule the next run, unless another reconcile has ended this one."""
    now = timezone.now()
    if conclusion.passed is None:
        result = {"obstacle": conclusion.problem, "due_at": now + RETRY_AFTER}
        if test.name == ClusterTest.Name.USERS and test.passed is None:
            # Every pod waits for this answer, even one that would free a full claim. "No" is always safe.
            result |= {"passed": False, "problem": conclusion.problem, "obstacle": "", "concluded_at": now}
    else:
        result = {**conclusion._asdict(), "obstacle": "", "concluded_at": now, "due_at": now + REPEAT_AFTER}
        result["has_ever_passed"] = test.has_ever_passed or conclusion.passed
    has_ended = row.update(run_id=new_run_id(), is_running=False, **result)
    if has_ended and conclusion.problem not in ("", test.problem):
        log.warning("The cluster test `%s` has not passed. %s.", test.name, conclusion.problem)
