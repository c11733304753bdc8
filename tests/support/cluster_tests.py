"""The results of Kimo's tests of its cluster, for tests that are about something else."""

from datetime import timedelta

from django.utils import timezone

from environments.runtime import current
from kimo.core.models import ClusterTest
from projects import models as tenants
from tests.support.waiting import eventually


def assume(*, enforces_policies=True, user_namespaces=False, user_namespace_problem="Nobody has tried them"):
    """Store these results, with no run due. None stands for a test that has had no result yet."""
    now = timezone.now()
    for name, passed in {"policies": enforces_policies, "users": user_namespaces, "claim": True}.items():
        problem = (user_namespace_problem if name == "users" else "It has failed") if passed is False else ""
        result = {"passed": passed, "problem": problem, "concluded_at": None if passed is None else now}
        result |= {"has_ever_passed": True} if passed else {}
        ClusterTest.objects.update_or_create(name=name, defaults=result | {"due_at": now + timedelta(days=1)})
    forget()


def forget():
    """Empty this process's caches of the results."""
    tenants._find_sole_organization_id.cache_clear()
    current._fetch_isolation.cache_clear()


def wait_for_results(kimo, seconds=120):
    """Wait until a running Kimo has tested its cluster, and the pods of those tests are gone."""

    def is_done():
        metrics = kimo.http.get(f"{kimo.origin}/metrics", headers={"Authorization": f"Bearer {kimo.api.key}"})
        running = [
            line for line in metrics.text.splitlines() if line.startswith("kimo_cluster_test_pending{")
        ]
        assert running
        assert all(float(line.split()[-1]) == 0 for line in running), running
        return not kimo.namespace.get("pods,networkpolicies", "-lkimo.dev/kind=cluster-test")

    eventually(is_done, seconds)
