"""The installed chart, tested by running its pods' commands as processes."""

import json
import socket
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import count

import httpx
import pytest
from kubernetes.config import incluster_config

from environments.runtime.kubernetes.client import KubernetesClient, KubernetesError
from kimo import config
from tests.cluster.cluster import helm
from tests.support.api import APP, Api
from tests.support.release import METRICS_TOKEN, Release
from tests.support.waiting import eventually

MAX_ROUNDS = 1000


@pytest.fixture(scope="module")
def release(cluster, tmp_path_factory):
    if not cluster.is_stand_in:
        pytest.skip("It reaches into the test cluster's nodes")
    with Release(tmp_path_factory.mktemp("release"), cluster) as installed:
        yield installed


@pytest.fixture
def kimo(release):
    with release.cleaning_up():
        yield release


def test_setup_runs_before_the_deployments_and_logs_no_secret(kimo):
    log, deployments = kimo.first_setup
    assert [line for line in log.splitlines() if line[0] != "{"] == [f"Console: {kimo.origin}/admin/"]
    assert (kimo.api.key in log, deployments) == (False, [])
    assert [template["name"] for template in kimo.api.all("templates") if "demo" in template["name"]] == []


def test_the_chart_is_not_installed_without_its_secret(kimo):
    with pytest.raises(RuntimeError, match=r"a Secret absent in the namespace .* KIMO_SECRET_KEY"):
        helm(
            "upgrade",
            kimo.values | {"secret": "absent"},
            f"-n{kimo.name}",
            kubeconfig=kimo.cluster.kubeconfig,
        )


def test_pod_security_warns_of_a_pod_that_breaks_a_rule(kimo):
    """This shows that the absence of warnings when the release was installed means something."""
    values = kimo.values | {"volumes": [{"name": "disk", "hostPath": {"path": "/nowhere"}}]}
    values |= {"meter": {"enabled": False}, "builds": {"enabled": False}, "ingress": {"enabled": False}}
    values |= {"workloads": {"workspaces": {"existingClaim": "none"}}, "createNamespaces": False}
    target = {"kubeconfig": kimo.cluster.kubeconfig, "release": "unsafe"}
    values["networkPolicy"] = {"enabled": False}
    values["workloads"]["namespace"] = "default"
    try:
        with pytest.raises(RuntimeError, match=r"would violate PodSecurity .*restricted.*hostPath"):
            helm("install", values, f"-n{kimo.name}", "--no-hooks", **target)
    finally:
        helm("uninstall", None, f"-n{kimo.name}", **target)


def test_an_upgrade_sets_up_first_and_changes_only_what_it_must(kimo):
    def versions(deployments):
        return {
            (each["metadata"]["generation"], each["spec"]["template"]["spec"]["containers"][0]["image"])
            for each in deployments
        }

    def meters():
        return kimo.get("daemonsets", namespace=f"{kimo.name}-meter")

    old, new, token = kimo.values["image"], "localhost/kimo:next", kimo.get("secret", "kimo-meter")["data"]
    with pytest.raises(RuntimeError, match="pre-upgrade hooks failed"):
        kimo.helm("upgrade", image=new, settings={"KIMO_TIERS": "large"})
    assert "KIMO_TIERS is not valid" in kimo.setup_log
    assert versions(kimo.get("deployments") + meters()) == {(1, old)}

    session = kimo.session()
    kimo.helm("upgrade", image=new)
    assert versions(kimo.deployed_during_setup) == {(1, old)}
    assert versions(kimo.get("deployments") + meters()) == {(2, new)}
    assert kimo.get("secret", "kimo-meter")["data"] == token
    assert session.output("echo still here") == "still here\n"


def test_the_commands_in_the_chart_notes_work_in_the_pod_that_they_name(kimo):
    assert "deploy/kimo-gateway -- kimo doctor" in kimo.notes
    key = kimo.execute("gateway", "manage", "createkey").split()[-1]
    assert Api(kimo.origin, key).get("nodes").is_success
    checks = {
        each["name"]: each for each in json.loads(kimo.execute("gateway", "doctor", "--json"))["checks"]
    }
    assert [checks[name]["status"] for name in ("api", "database")] == ["ok", "ok"]
    # Given a kubeconfig, the doctor assumes `kimo up`, whose meters need one more permission.
    assert checks["permissions"]["detail"].startswith("Kimo may not get nodes/pods,")


def test_the_client_uses_the_mounted_token_which_cannot_list_kimos_own_pods(kimo, monkeypatch, tmp_path):
    """The release's processes get the same token in a kubeconfig."""
    (tmp_path / "token").write_text(kimo.namespace.token)
    monkeypatch.setattr(incluster_config, "SERVICE_TOKEN_FILENAME", str(tmp_path / "token"))
    monkeypatch.setattr(incluster_config, "SERVICE_CERT_FILENAME", str(kimo.cluster.folder / "api.crt"))
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "127.0.0.1")
    monkeypatch.setenv("KUBERNETES_SERVICE_PORT", str(kimo.api_port))
    monkeypatch.delenv("KUBECONFIG", raising=False)
    client = KubernetesClient(config.kubeconfig())
    assert client.list_objects(f"/api/v1/namespaces/{kimo.namespace.name}/pods")["kind"] == "PodList"
    with pytest.raises(KubernetesError, match="403"):
        client.list_objects(f"/api/v1/namespaces/{kimo.name}/pods")


def test_each_process_answers_its_probes(kimo):
    def silent_s(replica):
        return kimo.http.get(f"http://127.0.0.1:{replica.port}/healthz").json()["silent_s"]

    for name in kimo.pods.keys() - {"setup", "restored"}:
        (container,) = kimo.pods[name]["containers"]
        paths = {
            container[f"{kind}Probe"]["httpGet"]["path"] for kind in ("startup", "readiness", "liveness")
        }
        for replica in kimo.replicas[name]:
            assert paths == {replica.spec.readiness}
            eventually(replica.answers)
            if name not in kimo.services:  # Wait for another iteration of its main loop.
                eventually(lambda replica=replica: silent_s(replica) < 1.5)


def test_metrics_require_the_token(kimo):
    assert kimo.http.get(f"{kimo.origin}/metrics").status_code == 401
    scrape = kimo.http.get(f"{kimo.origin}/metrics", headers={"Authorization": f"Bearer {METRICS_TOKEN}"})
    assert 'kimo_process_up{process="courier"} 1' in scrape.text


def test_an_environment_sleeps_wakes_and_is_metered(kimo):
    environment = kimo.environment().becomes("active")
    assert environment.url.endswith(f".workloads.localhost:{kimo.port}")
    kimo.request(environment, "/file?name=kept", "PUT", content=b"yes")
    eventually(lambda: any(environment.usage().values()))
    environment.patch(agent_ttl_s=1, app_ttl_s=1)
    environment.becomes("suspended")
    assert kimo.request(environment, "/file?name=kept").text == "yes"


def test_an_instance_has_its_flag_and_the_scoreboard_gets_its_events(kimo, receiver):
    scoreboard = receiver()
    kimo.api.create("webhooks", url=scoreboard.url)
    instance = kimo.api.instance().becomes("Running")
    assert kimo.request(instance).json()["env"]["FLAG"] == instance["flag"]
    (policy,) = kimo.namespace.get("networkpolicies", f"-lkimo.dev/owner={instance.id}")
    (admitted,) = policy["spec"]["ingress"][0]["from"]
    assert list(admitted["namespaceSelector"]["matchLabels"].values()) == [kimo.name]
    labels = ",".join(map("=".join, admitted["podSelector"]["matchLabels"].items()))
    assert kimo.get("pods", f"-l{labels},app.kubernetes.io/component=gateway")
    eventually(lambda: scoreboard.types(instance.id))
    instance.delete()
    eventually(lambda: not kimo.leftovers(instance.id))


def test_a_session_runs_code_and_is_forked_through_the_bucket(kimo):
    session = kimo.session()
    assert session.output("echo 42 >answer; cat answer") == "42\n"
    snapshot = session.snapshot().becomes("ready")
    assert kimo.session(snapshot_id=snapshot.id).output("cat answer") == "42\n"


def test_a_rolling_restart_drops_no_request(kimo):
    busy, session = kimo.environment().becomes("active"), kimo.session()
    gated = APP | {"command": "until [ ! -e shut ]; do sleep 0.1; done; exec python3 -S app.py"}
    sleeper = kimo.environment(gated).becomes("active")
    (workspace,) = kimo.namespace.store.glob(f"v1/{sleeper.id}/*")
    with steady_load(kimo, busy), ThreadPoolExecutor(8) as threads:
        for replica in (*kimo.replicas["web"], *kimo.replicas["gateway"]):
            (workspace / "shut").touch()
            sleeper.do("suspend")
            eventually(lambda: not sleeper.pods())
            # Call through the Service, and also directly, so that this replica has a request in flight.
            own, gate = f"http://127.0.0.1:{replica.port}", f"open-{replica.port}"
            command = {"command": f"until [ -e {gate} ]; do sleep 0.1; done"}
            apis = [Api(origin, kimo.api.key) for origin in (kimo.origin, own)]
            waits = [threads.submit(api.post, f"{session.path}/runs?wait=60", json=command) for api in apis]
            addresses = [kimo.address(sleeper)]
            addresses += [addresses[0] | {"url": own}] * (replica.spec.name == "gateway")
            wakes = [threads.submit(kimo.http.post, **address, content=b"once") for address in addresses]
            eventually(lambda gate=gate: str(kimo.api.all(f"{session.path}/runs")).count(gate) == 2)
            eventually(sleeper.pods)

            grace_s = kimo.pods[replica.spec.name]["terminationGracePeriodSeconds"]
            stop = threads.submit(kimo.stop, replica, still_served_s=1, grace_s=grace_s)
            eventually(lambda replica=replica: not is_listening(replica))
            assert not any(each.done() for each in (stop, *waits, *wakes))
            (workspace / "shut").unlink()
            assert kimo.api.put(session.file(gate), content=b"").is_success
            assert [each.result().json().get("state") for each in waits] == ["succeeded"] * 2
            assert {each.result().status_code for each in wakes} == {200}
            assert stop.result() == 0
            eventually(kimo.all_replicas_are_up, 120)


def test_every_log_line_is_json_and_contains_no_secret(kimo):
    lines = [json.loads(line) for line in kimo.read_log().splitlines()]
    assert {line["process"] for line in lines} >= {"web", "gateway", "watcher"}
    assert [
        name for name in ("KIMO_SECRET_KEY", "KIMO_API_KEY") if kimo.settings[name] in kimo.read_log()
    ] == []


def test_after_a_restore_a_job_catches_up_before_anything_is_deployed(release):
    """This test must run last, since it removes the release's Deployments."""
    with pytest.raises(RuntimeError, match="Set restored only"):
        release.helm("upgrade", restored=True)
    release.helm("upgrade", accessOnly=True), release.kill_kimo_processes()
    release.helm("upgrade", restored=True, lastInvoice=1_000_000)
    assert "The database has caught up" in release.setup_log
    assert (release.deployed_during_setup, len(release.get("deployments"))) == ([], 7)
    (job,) = release.get("jobs")
    assert job["spec"]["template"]["spec"]["containers"][0]["args"][-1] == "--last-invoice=1000000"


def is_listening(replica):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", replica.port)) == 0


@contextmanager
def steady_load(kimo, environment):
    """Send requests on keep-alive connections without retries. Each must succeed and take effect once."""
    done, api, numbers = threading.Event(), Api(kimo.origin, kimo.api.key), count()
    calls = {
        "read": lambda: api.get(environment.path),
        "write": lambda: api.post("projects", json={"name": f"rolling-{next(numbers)}"}),
        "visit": lambda: kimo.request(environment, method="POST", content=b"hello"),
    }

    def repeat(call):
        outcomes = Counter()
        while outcomes.total() < MAX_ROUNDS and not done.wait(0.1):
            try:
                outcomes[call().status_code] += 1
            except httpx.TransportError as error:
                outcomes[repr(error)] += 1
        return outcomes

    with ThreadPoolExecutor(len(calls)) as threads:
        loads = {name: threads.submit(repeat, call) for name, call in calls.items()}
        try:
            yield
        finally:
            done.set()
    outcomes = {name: load.result() for name, load in loads.items()}
    print(outcomes)
    assert {name: set(each) for name, each in outcomes.items()} == {
        "read": {200},
        "write": {201},
        "visit": {200},
    }
    made = [each for each in api.all("projects", limit=1000) if each["name"].startswith("rolling-")]
    assert len(made) == outcomes["write"][201]
