"""What a Kubernetes cluster has been found to do. `environments.nodes.cluster_tests` runs the tests."""

from msgspec import Struct

from kimo.core.models import ClusterTest

# The names of the tests. Each is also the id of its pods' owner.
POLICY_TEST, USER_NAMESPACE_TEST, CLAIM_TEST = "test-policies", "test-users", "test-claim"


class ClusterFeatures(Struct, frozen=True):
    """The results of the tests. None means that a test has had no clear result yet."""

    enforces_policies: bool | None = None
    user_namespaces: bool | None = None
    """Whether a pod with `hostUsers: false` runs as root in a user namespace, and can write to the claim."""
    user_namespace_problem: str = ""
    """Why `user_namespaces` is False, as a sentence with no final full stop."""


def read_stored() -> ClusterFeatures:
    """Return the latest clear result of each test, with one query."""
    tests = ClusterTest.objects.in_bulk()
    policies, users = (tests.get(name, ClusterTest()) for name in (POLICY_TEST, USER_NAMESPACE_TEST))
    return ClusterFeatures(policies.passed, users.passed, users.problem)
