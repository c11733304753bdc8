"""Retention, metrics, set-up, restore and checks for nodes."""

from collections.abc import Iterator

from environments.nodes import checks
from environments.nodes.cluster_tests import reconciler as cluster_tests
from environments.nodes.cluster_tests.checks import check_cluster_tests, pending_tests
from environments.nodes.models import LIVE, Node
from kimo.core.models import ClusterTest
from kimo.core.observability.checks import Check
from kimo.ops.metrics import Metric
from kimo.ops.restore import Restore
from kimo.ops.retention import Rule, in_states, trace_rule
from projects.models import Organization

RETENTION_RULES = [Rule(Node, in_states("retired", due_at=None)), trace_rule(Node)]


def database_metrics() -> Iterator[Metric]:
    """Yield the number of live nodes in each state, their meters' silence, and the cluster tests' results."""
    nodes = list(Node.objects.filter(LIVE).values_list("name", "state", "meter_is_silent"))
    counts = [(state, 0) for state in Node.State.values if state != Node.State.RETIRED]
    yield Metric("nodes", "In each state.", "state", counts + [(state, 1) for _, state, _ in nodes])
    silent = [(name, is_silent) for name, _, is_silent in nodes]
    yield Metric("meter_silent", "1 while what runs there is not charged for.", "node", silent)
    results, pending = (
        ClusterTest.objects.values_list("name", "passed"),
        {test.name for test in pending_tests()},
    )
    passes = [(name, passed) for name, passed in results if passed is not None]
    yield Metric("cluster_test_passed", "1 if its last clear result was a pass.", "test", passes)
    runs = [(name, name in pending) for name, _ in results]
    yield Metric("cluster_test_pending", "1 while it runs, or has never had a result.", "test", runs)


def set_up(demo_organization: Organization | None) -> None:
    """Have the cluster tested again, since an upgrade or a restart may come with new settings."""
    ClusterTest.objects.exclude(name__in=cluster_tests.applicable_names()).delete()
    cluster_tests.schedule()


def after_restore(restore: Restore) -> None:
    """Forget that policies and the builders' sandbox have passed. The backup may be another cluster's."""
    names = ClusterTest.Name.POLICIES, ClusterTest.Name.BUILDS
    ClusterTest.objects.filter(name__in=names, passed=True).update(passed=None, concluded_at=None)
    cluster_tests.schedule()


def diagnose_with_database() -> Iterator[Check]:
    yield from [*check_cluster_tests(), checks.check_meters(), *checks.check_sizes()]
