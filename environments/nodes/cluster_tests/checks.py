"""The results of the cluster tests, as checks of `kimo doctor`."""

import time
from collections.abc import Iterator
from datetime import timedelta

from django.conf import settings
from django.db.models import Q, QuerySet
from django.utils.timesince import timesince

from environments.nodes.cluster_tests import reconciler
from environments.runtime import current
from kimo.core.models import ClusterTest
from kimo.core.observability import heartbeats
from kimo.core.observability.checks import Check, failed, passed, warned
from projects.models import Organization, operator_organization_id

Name = ClusterTest.Name
# A result this new is not tested again, so that polling /readyz?verbose starts few pods.
FRESH_FOR = timedelta(minutes=1)
WAIT_S, POLL_S = 20, 0.25
PASSES = {
    Name.POLICIES: "NetworkPolicies are enforced between pods",
    Name.USERS: "A pod can be root with users of its own",
    Name.CLAIM: "A pod can write to the workspaces' claim",
}
FIX_USERS = (
    "Root needs user namespaces or KIMO_RUNTIME_CLASS, a namespace whose Pod Security level is `baseline`, "
    "and a claim with idmapped mounts, which NFS lacks. See docs/operations/kubernetes-runtime.md."
)
FIX_CLAIM = (
    "The claim needs free space, and a driver that applies `fsGroup` or a root that group 1000 can write."
)


def pending_tests() -> QuerySet[ClusterTest]:
    """Return the tests that are running, or have never had a result."""
    return ClusterTest.objects.filter(Q(is_running=True) | Q(passed=None))


def check_cluster_tests() -> Iterator[Check]:
    """Ask the worker to run the tests again, wait a little for it, and yield a check for each."""
    reconciler.schedule(unless_newer_than=FRESH_FOR)
    deadline = time.monotonic() + WAIT_S
    while heartbeats.is_beating(heartbeats.TICK) and pending_tests().exists() and time.monotonic() < deadline:
        time.sleep(POLL_S)
    pending = set(pending_tests().values_list("name", flat=True))
    for test in ClusterTest.objects.order_by("name"):
        yield _describe(test, is_pending=test.name in pending)


def _describe(test: ClusterTest, *, is_pending: bool) -> Check:
    """Return the test's last result as a check. A pass is a warning while something holds up a newer run."""
    name, obstacle = test.name, f" The latest test is held up: {test.obstacle}." if test.obstacle else ""
    see_pods = (
        f"See `kubectl -n {settings.KUBERNETES['namespace']} describe pods -l kimo.dev/kind=cluster-test`."
    )
    if test.concluded_at is None or test.passed is None:
        waits = " Other organizations' workloads wait for it." if _holds_tenants_back(test) else ""
        return warned(
            name,
            f"Its test has had no result yet.{waits}{obstacle}",
            see_pods if obstacle else "Ask again soon.",
        )
    age = (
        f" That was {timesince(test.concluded_at)} ago, and a new test has been asked for."
        if is_pending
        else ""
    )
    detail = f"{test.problem or PASSES[Name(name)]}.{age}{obstacle}"
    if test.passed:
        return warned(name, detail, see_pods) if obstacle else passed(name, detail)
    if name == Name.CLAIM:
        return failed(name, f"A pod cannot write to the workspaces' claim. {detail}", FIX_CLAIM)
    if name == Name.USERS:
        return warned(
            name, f"Images that need root run only if the operator allows them. {detail}", FIX_USERS
        )
    isolation = current.cluster_features().isolation
    if isolation.is_optional:
        return warned(
            name, f"{detail} KIMO_ISOLATION=optional lets every organization run.", f"{isolation.fix}."
        )
    detail += " Only the operator's own organization can run workloads."
    fix = f"{isolation.fix}. Or, if all tenants trust each other, set KIMO_ISOLATION=optional."
    has_tenants = Organization.objects.filter(deleted_at=None).exclude(pk=operator_organization_id()).exists()
    return (failed if has_tenants else warned)(name, detail, fix)


def _holds_tenants_back(test: ClusterTest) -> bool:
    return test.name == Name.POLICIES and not settings.ISOLATION_IS_OPTIONAL
