"""The results of the cluster tests, as checks of `kimo doctor`."""

import time
from collections.abc import Iterator
from datetime import timedelta

from django.conf import settings
from django.db.models import Q, QuerySet
from django.utils.timesince import timesince

from environments.nodes.cluster_tests import reconciler
from environments.nodes.cluster_tests.pods import KIND
from kimo.core.models import ClusterTest
from kimo.core.observability import heartbeats
from kimo.core.observability.checks import Check, failed, passed, warned
from projects.access import Scope
from projects.models import (
    FIX_NETWORK_POLICIES,
    IsolationRequired,
    Organization,
    operator_organization_id,
    sole_organization_id,
)

Name = ClusterTest.Name
# A result this new is not tested again, so that polling /readyz?verbose starts few pods.
FRESH_FOR = timedelta(minutes=1)
WAIT_S, POLL_S = 20, 0.25
PASSES = {
    Name.POLICIES: "NetworkPolicies are enforced between pods",
    Name.USERS: "A pod can be root with users of its own",
    Name.CLAIM: "A pod can write to the workspaces' claim",
    Name.BUILDS: "A pod of KIMO_BUILD_RUNTIME_CLASS has a kernel of its own",
}
FIX_USERS = (
    "Root needs user namespaces or KIMO_RUNTIME_CLASS, a namespace whose Pod Security level is `baseline`, "
    "and a claim with idmapped mounts, which NFS lacks. See docs/operations/kubernetes-runtime.md."
)
FIX_BUILDS = (
    "Set KIMO_BUILD_RUNTIME_CLASS to a sandbox that the nodes can run, such as gVisor or Kata, "
    "or unset it. See docs/concepts/builds.md."
)
FIX_CLAIM = (
    "The claim needs free space, and a driver that applies `fsGroup` or a root that group 1000 can write."
)


def pending_tests() -> QuerySet[ClusterTest]:
    """Return the tests that are running, or have never had a result."""
    return ClusterTest.objects.filter(Q(is_running=True) | Q(passed=None))


def check_cluster_tests() -> Iterator[Check]:
    """Ask the worker to run the tests again, wait a little for it, and yield a check for each."""
    if settings.RUNTIME != "kubernetes":
        return
    reconciler.schedule(unless_newer_than=FRESH_FOR)
    deadline = time.monotonic() + WAIT_S
    while heartbeats.is_beating(heartbeats.TICK) and pending_tests().exists() and time.monotonic() < deadline:
        time.sleep(POLL_S)
    yield from map(_describe, ClusterTest.objects.order_by("name"))


def describe_halted_tenants(scope: Scope) -> str:
    """Return the console's warning for those whom a lack of isolation affects, and for staff, or else ""."""
    if not (sole := sole_organization_id()):
        return ""
    is_affected = _has_other_tenants() if scope.staff else set(scope.organization_ids) - {sole}
    return IsolationRequired().message if is_affected else ""


def _describe(test: ClusterTest) -> Check:
    """Return the test's last result as a check. A pass is a warning while something holds up a newer run."""
    namespace = settings.KUBERNETES["namespace"]
    if test.name == Name.BUILDS:
        namespace = settings.KUBERNETES["build_namespace"] or namespace
    see_pods = f"See `kubectl -n {namespace} describe pods -l kimo.dev/kind={KIND}`."
    obstacle = f" The latest test is held up: {test.obstacle}." if test.obstacle else ""
    if test.passed is None:
        detail = f"Its test has had no result yet.{_describe_waiting_work(test)}{obstacle}"
        return warned(test.name, detail, see_pods if obstacle else "Ask again in a minute.")
    detail = f"{test.problem or PASSES[Name(test.name)]}."
    if test.is_running and test.concluded_at:
        detail += f" That was {timesince(test.concluded_at)} ago, and a new test is under way."
    if not test.passed:
        return _describe_failure(test, detail + obstacle)
    return warned(test.name, detail + obstacle, see_pods) if obstacle else passed(test.name, detail)


def _describe_failure(test: ClusterTest, detail: str) -> Check:
    """Return a failed check if the test's result stops work, and otherwise a warning."""
    if test.name == Name.CLAIM:
        return failed(test.name, f"A pod cannot write to the workspaces' claim. {detail}", FIX_CLAIM)
    if test.name == Name.BUILDS:
        whose = "Builds" if settings.KUBERNETES["user_namespaces"] else "Tenants' builds"
        return failed(test.name, f"{whose} of a Containerfile are refused. {detail}", FIX_BUILDS)
    if test.name == Name.USERS:
        return warned(test.name, f"Images run as root only where the operator allows it. {detail}", FIX_USERS)
    if settings.ISOLATION_IS_OPTIONAL:
        detail += " KIMO_ISOLATION=optional lets every organization run."
        return warned(test.name, detail, f"{FIX_NETWORK_POLICIES}.")
    detail += " Only the operator's own organization can run workloads."
    fix = f"{FIX_NETWORK_POLICIES}. Or, if all tenants trust each other, set KIMO_ISOLATION=optional."
    return (failed if _has_other_tenants() else warned)(test.name, detail, fix)


def _describe_waiting_work(test: ClusterTest) -> str:
    if test.name == Name.POLICIES and not settings.ISOLATION_IS_OPTIONAL:
        return " Other organizations' workloads wait for it."
    if test.name == Name.BUILDS:
        return " Builds of a Containerfile wait for it."
    return " New pods wait for it." if test.name == Name.USERS else ""


def _has_other_tenants() -> bool:
    return Organization.objects.filter(deleted_at=None).exclude(pk=operator_organization_id()).exists()
