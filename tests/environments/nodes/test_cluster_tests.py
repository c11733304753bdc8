"""Kimo's tests of its cluster, run with real pods."""

from contextlib import contextmanager
from datetime import timedelta
from types import SimpleNamespace

import pytest
from django.utils import timezone
from msgspec.structs import replace

from environments.builds import builder
from environments.builds.outcomes import StepFailed, StepWaiting
from environments.nodes import ops
from environments.nodes.cluster_tests import checks, pods, policy_probe, reconciler, steps
from environments.runtime import current
from environments.runtime.features import ClusterFeatures
from environments.runtime.kubernetes import events
from kimo.core.models import ClusterTest
from kimo.core.scheduling import scheduler
from kimo.core.scheduling.controllers import registry
from kimo.ops.restore import Restore
from tests.cluster.node.images import BUSYBOX
from tests.support.cluster_tests import assume
from tests.support.needs import on_kubernetes, on_local
from tests.support.waiting import eventually


@pytest.fixture
def untested(runtime, stand_in):
    ClusterTest.objects.all().delete()
    ops.set_up(None)
    runtime.namespace.enforce("baseline")
    return runtime


def run(name, runtime):
    """Reconcile the test's next run, twice each time, until it ends. Return the row once nothing is left."""
    run_id = ClusterTest.objects.get(name=name).run_id

    def has_ended():
        reconciler.reconcile(run_id, "test"), reconciler.reconcile(run_id, "test")
        return not reconciler.running_ids([run_id])

    eventually(has_ended, 90)
    eventually(lambda: not runtime.leftovers(run_id))
    return ClusterTest.objects.get(name=name)


def opening(namespace, direction):
    """Allow all traffic in that direction, as a network plugin that lacks it does."""
    spec = {"podSelector": {}, "policyTypes": [direction.title()], direction: [{}]}
    policy = {"apiVersion": "networking.k8s.io/v1", "kind": "NetworkPolicy", "metadata": {"name": "open"}}
    return namespace.applied(policy | {"spec": spec})


@contextmanager
def enforcing(namespace, level):
    namespace.enforce(level)
    try:
        yield
    finally:
        namespace.enforce("baseline")


@contextmanager
def only_node(cluster, **options):
    with cluster.with_node("node-2", **options):
        cluster.kubectl("cordon", "node-1")
        yield


@on_kubernetes
def test_a_first_start_tests_everything_and_repeats_it_later(untested):
    assert len(scheduler.due_keys(registry[pods.KIND])) == 3
    assert current.cluster_features().enforces_policies is None
    for name in ("policies", "claim", "users"):
        test = run(name, untested)
        assert (test.passed, test.is_running, test.problem, test.obstacle) == (True, False, "", "")
        assert test.due_at - test.concluded_at == reconciler.REPEAT_AFTER
    assert list(untested.store.glob(".kimo-*")) == []
    assert current.cluster_features() == ClusterFeatures(True, True, "", had_user_namespaces=True)


@on_kubernetes
def test_pod_security_may_forbid_root_and_busybox_is_enough(untested, settings, busybox):
    settings.HELPER_IMAGE = BUSYBOX
    with enforcing(untested.namespace, "restricted"):
        assert run("users", untested).passed is False
    assert 'violates PodSecurity "restricted' in current.cluster_features().user_namespace_problem
    assert run("users", untested).passed


@on_kubernetes
def test_a_node_without_policies_or_user_namespaces_is_found_out(untested, stand_in, monkeypatch):
    assume(user_namespaces=True)
    monkeypatch.setattr(steps, "POLICY_GRACE_AFTER_PASS_S", 0)
    monkeypatch.setattr(events, "STALLED_AFTER", timedelta())
    with only_node(stand_in, policies="ignore", user_namespaces="refuse"):
        assert "against the egress and ingress rules" in run("policies", untested).problem
        assert "runtime does not support user namespaces" in run("users", untested).problem
    features = current.cluster_features()
    assert (features.enforces_policies, features.user_namespaces) == (False, False)
    assert features.had_user_namespaces


@on_kubernetes
def test_only_a_runtime_class_with_a_kernel_of_its_own_allows_root(untested, settings, monkeypatch):
    name = untested.namespace.name
    manifest = {"apiVersion": "node.k8s.io/v1", "kind": "RuntimeClass", "metadata": {"name": name}}
    settings.KUBERNETES = settings.KUBERNETES | {"runtime_class": name}
    current.workloads.cache_clear()
    with untested.namespace.applied(manifest | {"handler": "nvidia"}):
        assert "is no sandbox" in run("users", untested).problem
        # A stand-in has no sandbox, so here the node's kernel is what differs.
        nodes = [replace(node, kernel="another") for node in current.nodes().list()]
        monkeypatch.setattr(current.nodes(), "list", lambda: nodes)
        assert run("users", untested).passed


class BuilderStarted(Exception):
    """The build step has got as far as its pod."""


@pytest.fixture
def build(untested, settings, monkeypatch):
    """Set a RuntimeClass for builders, and return a function that runs the build step up to its pod."""

    def run_command(*arguments):
        raise BuilderStarted

    settings.REGISTRY = "registry.invalid/kimo"
    settings.KUBERNETES = settings.KUBERNETES | {"build_runtime_class": untested.namespace.name}
    current.workloads.cache_clear()
    monkeypatch.setattr(builder.step_pods, "run_command", run_command)
    monkeypatch.setattr(checks, "WAIT_S", 0)
    return lambda by_staff=False: builder.build(SimpleNamespace(pk="tpl-a", by_staff=by_staff))


def doctor_on_builds():
    (check,) = (check for check in checks.check_cluster_tests() if check.name == "builds")
    return check


def run_builds_test(runtime):
    """Run the test of builds, and wait until it has left nothing in the builders' namespace either."""
    test = run("builds", runtime)
    label = f"-lkimo.dev/kind={pods.KIND},kimo.dev/installation={current.workloads().config.installation}"
    eventually(lambda: not runtime.namespace.get("pods,networkpolicies", label, "--all-namespaces"))
    return test


@on_kubernetes
def test_builds_need_a_runtime_class_with_a_kernel_of_its_own(untested, build, monkeypatch):
    with pytest.raises(StepWaiting, match="still testing whether KIMO_BUILD_RUNTIME_CLASS"):
        build()
    assert "Builds of a Containerfile wait for it" in doctor_on_builds().detail

    name = untested.namespace.name
    assert run_builds_test(untested).passed is False
    with pytest.raises(StepFailed, match=f'RuntimeClass "{name}" not found'):
        build()

    manifest = {"apiVersion": "node.k8s.io/v1", "kind": "RuntimeClass", "metadata": {"name": name}}
    with untested.namespace.applied(manifest | {"handler": "nvidia"}):
        assert run_builds_test(untested).passed is False
        for by_staff in (False, True):
            with pytest.raises(StepFailed, match="KIMO_BUILD_RUNTIME_CLASS is no sandbox"):
                build(by_staff)
        assert "are refused. KIMO_BUILD_RUNTIME_CLASS is no sandbox" in doctor_on_builds().detail

        # A stand-in has no sandbox, so here the node's kernel is what differs.
        nodes = [replace(node, kernel="another") for node in current.nodes().list()]
        monkeypatch.setattr(current.nodes(), "list", lambda: nodes)
        assert run_builds_test(untested).passed
    assert "has a kernel of its own" in doctor_on_builds().detail
    with pytest.raises(BuilderStarted):
        build()


@on_kubernetes
def test_a_pass_vouches_for_neither_another_build_class_nor_a_restored_cluster(untested, build, settings):
    ops.set_up(None)
    ClusterTest.objects.update(passed=True)
    ops.after_restore(Restore())
    with pytest.raises(StepWaiting):
        build()

    ClusterTest.objects.update(passed=True)
    settings.KUBERNETES = settings.KUBERNETES | {"build_runtime_class": "another"}
    assert "KIMO_BUILD_RUNTIME_CLASS is not" in run("builds", untested).obstacle
    with pytest.raises(StepWaiting):
        build()


@on_kubernetes
def test_without_build_isolation_only_staff_need_no_sandbox(build, settings):
    settings.KUBERNETES = settings.KUBERNETES | {"user_namespaces": False}
    with pytest.raises(StepWaiting):
        build()
    with pytest.raises(BuilderStarted):
        build(by_staff=True)


@on_kubernetes
def test_with_no_build_class_builds_need_no_test(build, settings):
    ops.set_up(None)
    assert ClusterTest.objects.filter(name="builds").exists()
    settings.KUBERNETES = settings.KUBERNETES | {"build_runtime_class": ""}
    ops.set_up(None)
    with pytest.raises(BuilderStarted):
        build()
    assert not ClusterTest.objects.filter(name="builds").exists()


@on_kubernetes
@pytest.mark.parametrize("direction", ["ingress", "egress"])
def test_enforcing_one_direction_is_not_enough(untested, monkeypatch, direction):
    monkeypatch.setattr(steps, "POLICY_GRACE_S", 0)
    with opening(untested.namespace, direction):
        test = run("policies", untested)
    assert test.passed is False
    assert f"against the {direction} rules" in test.problem


@pytest.mark.parametrize(
    ("is_open", "verdict"),
    [
        pytest.param(lambda port, at: port == "control" or at < 15, "enforced", id="slow to forbid"),
        pytest.param(lambda port, at: port == "control" and at > 40, "enforced", id="slow to allow"),
        pytest.param(lambda port, at: at > 40, "not enforced: in out", id="slow network"),
        pytest.param(lambda port, at: at < 1, "", id="network fails"),
        pytest.param(lambda port, at: at % 2 < 1, "not enforced: in", id="network flaps"),
        pytest.param(lambda port, at: False, "", id="no network"),
    ],
)
def test_only_a_working_network_that_blocks_counts_as_enforcement(monkeypatch, is_open, verdict):
    clock = SimpleNamespace(now=0.0, monotonic=lambda: clock.now)
    clock.sleep = lambda seconds: setattr(clock, "now", clock.now + seconds)
    monkeypatch.setattr(policy_probe, "time", clock)

    def answers(address, timeout_s):
        clock.sleep(0.3)
        return is_open(address, clock.now)

    assert policy_probe.judge("control", {"in": "a", "out": "b"}, 20, 80, answers) == verdict


@on_kubernetes
@pytest.mark.parametrize("before", [None, False])
def test_a_broken_network_is_not_taken_for_enforcement(untested, monkeypatch, before):
    assume(enforces_policies=before)
    client = pods.client
    monkeypatch.setattr(pods, "client", lambda *arguments: replace(client(*arguments), sibling_ports=()))
    monkeypatch.setattr(pods, "NETWORK_TIMEOUT_S", 1)
    monkeypatch.setattr(steps, "POLICY_GRACE_S", 0)
    test = run("policies", untested)
    assert test.passed is before
    assert "cannot reliably reach another" in test.obstacle
    assert test.due_at <= timezone.now() + reconciler.RETRY_AFTER


@on_kubernetes
def test_a_claim_that_cannot_be_written_says_nothing_of_user_namespaces(untested, monkeypatch):
    monkeypatch.setattr(pods.storage, "STORE", replace(pods.storage.STORE, read_only=True))
    claim = run("claim", untested)
    assert claim.passed is False
    assert "Read-only file system" in claim.problem

    # Pods do not wait for good for a first answer, and a later one does not take their users away.
    assert run("users", untested).passed is False
    assume(user_namespaces=True)
    users = run("users", untested)
    assert users.passed
    assert "Even an ordinary pod fails" in users.obstacle


@on_kubernetes
def test_a_pod_that_is_killed_or_overdue(untested, monkeypatch, settings):
    assume()
    monkeypatch.setattr(pods, "WRITE", "kill -9 $$")
    killed = run("claim", untested)
    assert (killed.passed, "code 137" in killed.obstacle) == (True, True)
    monkeypatch.setattr(pods, "WRITE", "sleep 600")  # As on a mount that hangs.
    monkeypatch.setattr(steps, "COMMAND_TIMEOUT", timedelta())
    settings.START_DEADLINE_S = 0
    overdue = run("claim", untested)
    assert (overdue.passed, "did not finish in time" in overdue.problem) == (False, True)


@on_kubernetes
def test_with_no_shared_claim_none_is_mounted(untested, settings):
    settings.KUBERNETES = settings.KUBERNETES | {"workspace_claim": ""}
    current.workloads.cache_clear()
    ops.set_up(None)
    assert set(ClusterTest.objects.values_list("name", flat=True)) == {"policies", "users"}
    assert run("users", untested).passed


@on_kubernetes
def test_the_sweep_removes_what_a_crash_has_left_of_a_run(untested, sweep):
    test = ClusterTest.objects.get(name="policies")
    reconciler.reconcile(test.run_id, "test")
    untested.lose_pod(SimpleNamespace(id=test.run_id), "server")
    sweep()
    assert untested.leftovers(test.run_id)  # The policy of a run that is under way stays.
    reconciler.reconcile(test.run_id, "test")
    test.delete()
    eventually(lambda: sweep() and not untested.leftovers(test.run_id))


@on_kubernetes
def test_a_restored_backup_does_not_vouch_for_the_network(runtime):
    ops.after_restore(Restore())
    assert current.cluster_features().enforces_policies is None
    assert len(scheduler.due_keys(registry[pods.KIND])) == 3


@on_local
def test_the_local_runtime_has_none(runtime):
    assume()
    ops.set_up(None)
    assert not ClusterTest.objects.exists()


@pytest.mark.parametrize(
    ("own", "ordinary", "expected"),
    [
        ("0 131072 65536", "0 0 4294967295", True),
        ("0 131072 65536", "0 100000 655360", True),
        ("0 0 4294967295", "0 0 4294967295", False),
        ("0 1000 1 1 100000 65536", "0 1000 1 1 100000 65536", False),
        ("0 0 4294967295", "0 100000 65536", False),
        ("", "0 0 4294967295", False),
    ],
)
def test_a_dropped_host_users_field_shows_in_the_uid_map(own, ordinary, expected):
    assert steps.is_own_namespace(own.split(), ordinary.split()) is expected
