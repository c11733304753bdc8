"""`kimo doctor`, with each part broken in turn."""

import json
import os
import subprocess
import sys
from datetime import timedelta

import pytest
from django.db import connection
from django.db.migrations.recorder import MigrationRecorder

from billing.tiers import Tier
from environments.nodes import checks, metering
from environments.nodes.cluster_tests import checks as cluster_checks
from environments.nodes.models import Node
from environments.runtime import current
from environments.runtime.local import diagnostics as machine
from environments.runtime.local.protocol import NodeDiagnosis
from environments.runtime.nodes import NodeInfo
from environments.runtime.workloads import Isolation
from kimo.core import redis
from kimo.core.models import ClusterTest
from kimo.core.observability import heartbeats
from kimo.ops import diagnostics
from tests.support.api import wsgi_handler
from tests.support.cli import Cli, serving
from tests.support.cluster_tests import assume, wait_for_results
from tests.support.needs import needs_containers, on_kubernetes, on_local, only_kubernetes
from tests.support.waiting import eventually, free_port


@pytest.fixture
def kimo(staff, runtime, monkeypatch, settings):
    """With only an address and a key, and every process at work."""
    settings.TIERS = [(0.5, 512, 2048)]
    monkeypatch.setattr(cluster_checks, "FRESH_FOR", timedelta(hours=1))
    monkeypatch.setattr(cluster_checks, "WAIT_S", 0)
    if runtime.name == "kubernetes":
        assume(user_namespaces=True)
    runtime.node(staff)
    metering.mark_heard(runtime.node_name)
    monkeypatch.setattr(heartbeats, "LIFETIME_S", 600)
    for heartbeat, _ in diagnostics.PROCESSES.values():
        heartbeats.beat(heartbeat)
    with serving(wsgi_handler()) as url:
        yield Cli(url, staff.key, KIMO_HOME=None)


def failure(kimo, name):
    """What it says of the one check that has failed."""
    (check,) = [each for each in kimo.json("doctor", code=1)["checks"] if each["status"] == "failed"]
    assert check["name"] == name
    return f"{check['detail']} {check['mend']}"


def result(kimo, name, code=0):
    """Return the status of that check, and what it says."""
    (found,) = [each for each in kimo.json("doctor", code=code)["checks"] if each["name"] == name]
    return f"{found['status']}: {found['detail']} {found['mend']}"


@needs_containers
def test_all_is_well_until_no_node_takes_pods(kimo, runtime, request):
    assert {each["status"] for each in kimo.json("doctor")["checks"]} == {"ok"}
    if runtime.name == "kubernetes":
        request.getfixturevalue("stand_in")
    hosts = current.nodes().list()
    try:
        for host in hosts:
            current.nodes().cordon(host, cordoned=True)
        assert "kimo nodes uncordon" in failure(kimo, "runtime")
    finally:
        for host in hosts:
            current.nodes().cordon(host, cordoned=host.cordoned)


@on_local
def test_a_silent_process_is_named_to_any_key(kimo, api):
    kimo = kimo.with_env(KIMO_API_KEY=api.key)
    for name, (heartbeat, _) in diagnostics.PROCESSES.items():
        redis.client().delete(f"kimo:heartbeat:{heartbeat}")
        assert f"kimo serve {name}" in failure(kimo, name)
        heartbeats.beat(heartbeat)
    redis.client().delete(f"kimo:heartbeat:{heartbeats.WORKER}", f"kimo:heartbeat:{heartbeats.TICK}")
    assert "To fix it: Start `kimo up`, or `kimo serve worker`" in kimo("doctor", code=1).stdout
    assert failure(kimo, "worker")


@on_local
def test_only_staff_and_those_with_the_settings_are_told_the_causes(kimo, api, settings, tmp_path):
    settings.NODE_SOCKET = tmp_path / "gone"
    assert "kimo serve node" in failure(kimo, "runtime")
    assert "kimo serve node" in failure(
        kimo.with_env(KIMO_API_KEY=None, KIMO_HOME=str(settings.HOME.path)), "runtime"
    )
    for key in (api.key, None):
        assert (
            "skipped  runtime        That takes a staff key"
            in kimo.with_env(KIMO_API_KEY=key)("doctor").stdout
        )
    assert "createkey" in failure(kimo.with_env(KIMO_API_KEY="wrong"), "key")
    settings.NODE_SOCKET = settings.HOME.node_socket


@on_local
def test_redis_without_notifications_or_out_of_reach(kimo, settings):
    redis.client().config_set("notify-keyspace-events", "")
    try:
        assert "notify-keyspace-events Ex" in failure(kimo, "notifications")
    finally:
        redis.client().config_set("notify-keyspace-events", "Ex")
    settings.REDIS_URL = f"redis://:hush@127.0.0.1:{free_port()}"
    redis.client.cache_clear()
    try:
        assert "KIMO_REDIS_URL" in (said := failure(kimo, "redis"))
        assert "hush" not in said
    finally:
        redis.client.cache_clear()


@on_local
def test_a_database_that_is_behind_or_a_replica(kimo, monkeypatch):
    newest = MigrationRecorder(connection).migration_qs.filter(app="sessions").latest("pk")
    newest.delete()
    try:
        assert "kimo manage setup" in failure(kimo, "database")
    finally:
        newest.save()
    replica = connection.get_connection_params() | {"options": "-c default_transaction_read_only=on"}
    monkeypatch.setattr(connection, "get_connection_params", lambda: replica)
    assert "takes no writes" in diagnostics.run_checks()[0].detail


@on_local
def test_a_node_that_cannot_write_or_isolate(kimo, runtime):
    aside = runtime.store.rename(runtime.store.with_name("aside"))
    try:
        assert f"cannot write its workspaces: {runtime.store}" in failure(kimo, "permissions")
    finally:
        aside.rename(runtime.store)
    assert (
        machine._check_permissions(NodeDiagnosis(Isolation("no namespaces"), write_error="")).status
        == "warning"
    )


@on_kubernetes
def test_a_cluster_that_withholds_rights_a_claim_or_any_answer(kimo, runtime, settings, tmp_path):
    namespace, right = runtime.namespace, settings.KUBERNETES
    settings.KUBERNETES = right | {"namespace": namespace.build_namespace}  # Its Role is smaller.
    said = failure(kimo, "permissions")
    assert f"In {namespace.build_namespace}, Kimo may not: patch pods, watch pods, patch pods/resize," in said
    assert "update deployments.apps" in said
    assert "create pods," not in said
    assert "Install the chart" in said

    settings.KUBERNETES = right | {"workspace_claim": "missing"}
    assert "KIMO_WORKSPACE_CLAIM" in failure(kimo, "workspaces")

    (stale := tmp_path / "kubeconfig").write_text(
        namespace.kubeconfig.read_text().replace(namespace.token, "old")
    )
    settings.KUBERNETES = right | {"kubeconfig": str(stale)}
    assert "Renew the credentials" in failure(kimo, "runtime")
    stale.write_text("not: [a kubeconfig")
    assert "KUBECONFIG" in failure(kimo, "runtime")
    settings.KUBERNETES = right


@on_local
def test_a_meter_that_is_unheard_silent_or_blind(kimo):
    Node.objects.update(meter_heard_at=None)
    assert result(kimo, "meters").startswith("warning: No meter has reported yet from local.")
    Node.objects.update(meter_is_silent=True)
    assert "silent on local. What runs there is not charged" in failure(kimo, "meters")
    Node.objects.update(meter_is_silent=False, meter_problem="Its kubelet answers 403.")
    assert "Its kubelet answers 403." in failure(kimo, "meters")


@on_local
def test_object_storage_is_written_and_left_as_it_was(kimo, settings, tmp_path):
    def store_in(folder):
        default = settings.STORAGES["default"]
        settings.STORAGES = settings.STORAGES | {"default": default | {"OPTIONS": {"location": folder}}}

    store_in(tmp_path / "objects")
    assert result(kimo, "objects").startswith("ok")
    assert list((tmp_path / "objects").iterdir()) == []
    (tmp_path / "file").touch()
    store_in(tmp_path / "file" / "objects")
    assert "cannot be written: Not a directory" in failure(kimo, "objects")


@on_kubernetes
def test_tiers_and_builders_are_held_against_the_nodes(kimo, settings, stand_in):
    settings.TIERS = [(1, 512, 2048), (65, 512, 2**21)]
    settings.REGISTRY, settings.BUILD_SIZE = "registry.example.com", (1, 2**19, 1)
    said = "warning: Tier 2 fits on no node: it needs 65 CPU (node-1 has 64)"
    said += " and 2097152 MiB of disk (node-1 has 1048576)."
    assert result(kimo, "tiers").startswith(said)
    assert "it needs 524288 MiB of memory (node-1 has 262144)" in result(kimo, "builders")
    settings.TIERS = settings.TIERS[1:]
    assert "KIMO_TIERS" in failure(kimo, "tiers")


def test_a_tier_must_fit_on_one_node():
    hosts = [NodeInfo("fast", "", "", False, 8, 1024), NodeInfo("roomy", "", "", False, 1, 8192)]
    assert checks.describe_misfit("It", Tier(8, 1024, 10**9), hosts) == ""
    assert checks.describe_misfit("It", Tier(2, 2048, 1), hosts).startswith("It fits on no node")


@on_kubernetes
def test_the_cluster_tests_are_shown_and_asked_for_again(kimo, staff, settings, monkeypatch):
    settings.ISOLATION_IS_OPTIONAL = False
    assume(enforces_policies=None, user_namespace_problem="NFS is in the way")
    assert "warning: Its test has had no result yet. Other organizations'" in result(kimo, "policies")
    assert "NFS is in the way" in result(kimo, "users")
    assume(enforces_policies=False)
    assert result(kimo, "policies").startswith("warning")
    staff.create("organizations", name="Second")
    assert "KIMO_ISOLATION=optional" in failure(kimo, "policies")
    settings.ISOLATION_IS_OPTIONAL = True
    assert result(kimo, "policies").startswith("warning")

    claim = ClusterTest.objects.filter(name="claim")
    assert not claim.get().is_running
    monkeypatch.setattr(cluster_checks, "FRESH_FOR", timedelta())
    assert "a new test is under way" in result(kimo, "claim")
    claim.update(obstacle="FailedMount")
    assert result(kimo, "claim").startswith("warning")
    claim.update(passed=False, problem="No space left on device")
    assert "No space left on device" in failure(kimo, "claim")


@on_local
def test_a_doctor_with_other_settings_leaves_the_results_alone(kimo):
    assume()
    before = list(ClusterTest.objects.order_by("name").values())
    kimo("doctor")
    assert list(ClusterTest.objects.order_by("name").values()) == before


@only_kubernetes
def test_a_running_kimo_tests_its_cluster_and_hears_its_meter(stack):
    def statuses():
        report = stack.api.get(f"{stack.origin}/readyz?verbose").json()
        found = {each["name"]: each["status"] for each in report["checks"]}
        assert [found[name] for name in ("claim", "users", "objects", "meters")] == ["ok"] * 4, report
        assert found["policies"] == ("ok" if stack.namespace.cluster.is_stand_in else "warning"), report
        return True

    eventually(statuses)
    wait_for_results(stack)


@pytest.mark.parametrize(
    ("setting", "broken"),
    [({}, ["api", "database", "redis", "runtime"]), ({"KIMO_RUNTIME": "docker"}, ["api", "settings"])],
)
def test_it_works_while_kimo_is_down(tmp_path, setting, broken):
    environ = {"PATH": os.defpath, "KIMO_HOME": str(tmp_path), "KIMO_PORT": str(free_port()), **setting}
    done = subprocess.run(
        [sys.executable, "-m", "kimo", "doctor", "--json"], env=environ, capture_output=True
    )
    assert (done.returncode, done.stderr.removeprefix(b"Checking\n")) == (1, b"")  # Progress, if it is slow.
    failed = [check for check in json.loads(done.stdout)["checks"] if check["status"] == "failed"]
    assert [check["name"] for check in failed if check["mend"]] == broken


def test_a_mistyped_home_is_not_looked_at(tmp_path):
    kimo = Cli(f"http://127.0.0.1:{free_port()}", KIMO_HOME=str(tmp_path / "typo"))
    assert [check["name"] for check in kimo.json("doctor", code=1)["checks"]] == ["api"]
