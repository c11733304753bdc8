"""What a Kubernetes cluster has been found to do. `environments.nodes.cluster_tests` runs the tests."""

from django.conf import settings
from msgspec import Struct

from environments.runtime.workloads import Isolation
from kimo.core.models import ClusterTest
from projects.models import FIX_NETWORK_POLICIES

Name = ClusterTest.Name


class ClusterFeatures(Struct, frozen=True):
    """The results of the tests. None means that a test has had no clear result yet."""

    enforces_policies: bool | None = None
    user_namespaces: bool | None = None
    """Whether a pod with `hostUsers: false` runs as root in a user namespace, and can write to the claim.

    With a RuntimeClass, which takes the namespace's place, it is whether such a pod runs as root there.
    """
    user_namespace_problem: str = ""
    """Why `user_namespaces` is False, as a sentence with no final full stop."""
    had_user_namespaces: bool = False
    """Whether `user_namespaces` has ever been True, so that files of several users may be stored."""

    @property
    def isolation(self) -> Isolation:
        """Return where the cluster is known to fall short of isolating pods."""
        if self.enforces_policies is not False:
            return Isolation()
        problem = "this cluster does not enforce NetworkPolicies"
        return Isolation(problem, FIX_NETWORK_POLICIES, settings.ISOLATION_IS_OPTIONAL, is_network_only=True)


def read_stored() -> ClusterFeatures:
    """Return the latest clear result of each test, with one query."""
    tests = ClusterTest.objects.in_bulk()
    policies, users = (tests.get(name, ClusterTest()) for name in (Name.POLICIES, Name.USERS))
    return ClusterFeatures(policies.passed, users.passed, users.problem, users.has_ever_passed)
