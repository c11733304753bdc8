"""Tests of behaviour that only the Kubernetes runtime has."""

import json
import socket
from collections import Counter
from contextlib import closing
from datetime import timedelta
from functools import partial
from http.server import BaseHTTPRequestHandler, HTTPServer
from threading import Thread

import pytest
from django.utils import timezone

from environments.controller import pod_actions
from environments.kinds.sandboxes.pods import session_spec
from environments.kinds.workspaces.models import Environment
from environments.kinds.workspaces.reconciler import reconcile
from environments.runtime import current, egress
from environments.runtime.kubernetes import client, events, manifests
from environments.runtime.kubernetes.manifests import ClusterConfig
from environments.runtime.kubernetes.status import read_pod
from environments.runtime.kubernetes.workloads import KubernetesWorkloads
from environments.runtime.pod import Pod
from environments.runtime.spec import BUILDER, Limits, Owner, PodRef, PodSpec
from environments.runtime.workloads import RuntimeUnavailable
from tests.cluster.node.images import BUSYBOX
from tests.cluster.proxy import FaultProxy
from tests.support.api import status_and_code
from tests.support.needs import on_kubernetes
from tests.support.registry import LOGIN, Registry
from tests.support.runtimes import row_of
from tests.support.waiting import eventually, run_concurrently

PORTS = [{"name": "web", "port": 8000}, {"name": "raw", "port": 9000, "protocol": "tcp"}]
HTTPD = ["sh", "-c", "exec httpd -f -p $PORT"]


@pytest.fixture
def proxy(runtime, settings):
    with closing(FaultProxy(runtime.namespace)) as proxy:
        runtime.configure(settings, proxy.kubeconfig)
        current.workloads.cache_clear()
        yield proxy


def owned_objects(runtime, kind, environment):
    return runtime.namespace.get(kind, f"-lkimo.dev/owner={environment.id}")


@on_kubernetes
def test_a_pod_is_locked_down_and_its_secrets_are_elsewhere(api, runtime):
    environment = runtime.settle(
        api.environment({"ports": PORTS}, secret_env={"TOKEN": "hush-hush"}), "active"
    )
    (pod,), (policy,) = (
        owned_objects(runtime, "pods", environment),
        owned_objects(runtime, "networkpolicies", environment),
    )
    assert "hush-hush" not in json.dumps(pod)
    assert pod["spec"]["automountServiceAccountToken"] is False
    assert pod["spec"]["containers"][0]["resources"]["limits"]["memory"] == "512Mi"
    assert int(policy["metadata"]["resourceVersion"]) < int(pod["metadata"]["resourceVersion"])
    assert policy["spec"]["podSelector"]["matchLabels"].items() <= pod["metadata"]["labels"].items()
    assert policy["spec"]["policyTypes"] == ["Ingress", "Egress"]
    assert "egress" not in policy["spec"]
    from_kimo, from_anyone = policy["spec"]["ingress"]
    assert from_kimo["from"][0]["podSelector"] == {"matchLabels": {"app.kubernetes.io/name": "kimo"}}
    assert [port["port"] for port in from_kimo["ports"]] == [8000, 49983]
    assert from_anyone == {"ports": [{"port": 9000, "protocol": "TCP"}]}


@on_kubernetes
def test_policy_and_secrets_follow_changes_and_go_with_the_environment(api, runtime, settings):
    settings.KUBERNETES = settings.KUBERNETES | {"dns_networks": ("169.254.20.10/32",)}
    current.workloads.cache_clear()
    environment = runtime.settle(
        api.environment({"egress": True}, secret_env={"TOKEN": "hush-hush"}), "active"
    )
    dns, addresses = owned_objects(runtime, "networkpolicies", environment)[0]["spec"]["egress"]
    assert {port["port"] for port in dns["ports"]} == {53}
    assert {"ipBlock": {"cidr": "169.254.20.10/32"}} in dns["to"]
    assert {"10.0.0.0/8", "169.254.0.0/16"} <= set(addresses["to"][0]["ipBlock"]["except"])
    environment.patch(template=api.template()["name"], secret_env={})
    environment.do("restart")
    runtime.settle(environment, "active")
    assert "egress" not in owned_objects(runtime, "networkpolicies", environment)[0]["spec"]
    eventually(
        lambda: [secret.get("data") for secret in owned_objects(runtime, "secrets", environment)] == [None]
    )
    environment.delete()
    runtime.settle(environment, "deleted")
    eventually(lambda: not owned_objects(runtime, "pods,networkpolicies,secrets", environment))


@on_kubernetes
def test_a_start_that_comes_late_does_not_bring_back_an_old_policy(api, runtime, monkeypatch):
    environment, workloads = runtime.settle(api.environment({"egress": True}), "active"), current.workloads()
    environment.do("restart")
    runtime.lose_pod(environment)

    def create_after_newer_start(spec):
        monkeypatch.undo()
        environment.patch(template=api.template()["name"])
        environment.do("suspend"), environment.do("wake")
        runtime.settle(environment, "active")
        workloads.create(spec)

    monkeypatch.setattr(workloads, "create", create_after_newer_start)
    reconcile(environment.id, "test")
    assert "egress" not in owned_objects(runtime, "networkpolicies", environment)[0]["spec"]


@on_kubernetes
def test_an_address_that_two_pods_report_is_routed_to_neither(api, runtime, stand_in):
    a, b = (runtime.settle(api.environment(), "active") for _ in "ab")

    def report(environment, ip):
        status = json.dumps({"status": {"podIP": ip, "podIPs": [{"ip": ip}]}})
        patch = ("--subresource=status", "--type=merge", "-p", status)
        runtime.namespace.kubectl("patch", "pod", runtime.pod(environment).name, *patch)

    own = runtime.pod(a).ip
    report(a, runtime.pod(b).ip)
    for environment in (a, b, a):
        assert status_and_code(api.post(f"{environment.path}:failure")) == (503, "not_ready")
        assert "another pod reports its IP" in environment["reason"]
    report(a, own)
    assert a.do("ensure")["upstream"] != b.do("ensure")["upstream"]


@on_kubernetes
def test_a_full_quota_is_named_and_waited_out(api, runtime):
    kubectl = runtime.namespace.kubectl
    kubectl("create", "quota", "none", "--hard=pods=0")
    try:
        kubectl("wait", "--for=jsonpath={.status.used.pods}", "quota/none")
        environment = api.environment()
        runtime.reconcile_until(environment, lambda: "exceeded quota" in environment["reason"])
    finally:
        kubectl("delete", "quota", "none")
    assert runtime.settle(environment, "active").states() == ["starting", "active"]


@on_kubernetes
def test_a_helper_pod_that_its_node_rejects_is_recreated(api, runtime, monkeypatch):
    monkeypatch.setattr(pod_actions, "REPLACE_ENDED_AFTER", timedelta(0))
    create = current.workloads().create

    def create_rejected(spec):
        """Create the pod with the status that a kubelet writes when it has no room after all."""
        monkeypatch.setattr(current.workloads(), "create", create)
        pod = manifests.pod(spec, current.workloads().config)
        pod["spec"]["schedulerName"] = "none"
        runtime.namespace.kubectl("create", "-f-", stdin=json.dumps(pod))
        status = json.dumps({"status": {"phase": "Failed", "reason": "OutOfcpu"}})
        runtime.namespace.kubectl(
            "patch", "pod", manifests.pod_name(spec.ref), "--subresource=status", "-p", status
        )

    monkeypatch.setattr(current.workloads(), "create", create_rejected)
    assert runtime.settle(api.environment(), "active").states() == ["starting", "active"]


@on_kubernetes
def test_no_two_pods_look_like_replicas_and_each_has_an_owner(api, runtime):
    """AWS's network policy agent shares policies among pods whose names differ only in the last part."""
    for _ in range(2):
        runtime.settle(api.environment(), "active")
    pods = [pod["metadata"] for pod in runtime.namespace.get("pods")]
    assert len({pod["name"].rpartition("-")[0] for pod in pods}) == len(pods) >= 2
    assert {pod["ownerReferences"][0]["kind"] for pod in pods} == {"NetworkPolicy"}


@on_kubernetes
def test_a_pod_with_an_earlier_name_is_reached_and_removed_and_gets_no_twin(api, runtime, monkeypatch):
    with monkeypatch.context() as earlier:
        earlier.setattr(manifests, "pod_name", lambda ref: ref.name)
        session = runtime.session(api)
    current.workloads().create(session_spec(row_of(session)))
    assert [pod.name for pod in current.workloads().list(session.id)] == [f"kimo-{session.id}"]
    assert runtime.output(session, "echo reached") == "reached\n"
    session.delete()
    runtime.settle(session, "stopped")
    eventually(lambda: not runtime.leftovers(session.id))


@pytest.mark.parametrize(
    ("config", "runtime_class", "has_user_namespace"),
    [
        ({}, None, True),
        ({"build_runtime_class": "kata"}, "kata", False),
        ({"user_namespaces": False}, "gvisor", False),
    ],
)
def test_a_builder_never_has_both_a_sandbox_and_a_user_namespace(config, runtime_class, has_user_namespace):
    ref = PodRef(Owner("template", "a", ""), BUILDER)
    spec = PodSpec(ref=ref, image="b", command=(), limits=Limits(1, 64, 64), user=0)
    pod = manifests.pod(spec, ClusterConfig("a", "b", "c", "d", runtime_class="gvisor", **config))["spec"]
    assert (pod.get("runtimeClassName"), "hostUsers" in pod) == (runtime_class, has_user_namespace)


def test_container_start_errors_are_described_and_classified():
    """The stand-in node has no such runtime, so these statuses are written out."""

    def pod(**container):
        metadata = {"uid": "1", "labels": {}, "creationTimestamp": "2026-01-01T00:00:00Z"}
        status = {"containerStatuses": [{"name": "main", **container}]}
        return read_pod({"metadata": metadata, "spec": {"containers": []}, "status": status})

    def waiting(reason, message=""):
        return {"waiting": {"reason": reason, "message": message}}

    ending = {"reason": "StartError", "exitCode": 128, "message": '"pyhton": executable file not found'}
    mistyped = pod(state=waiting("CrashLoopBackOff"), lastState={"terminated": ending})
    assert ending["message"] in mistyped.describe_status()
    assert pod(
        state=waiting("CreateContainerError", "failed to generate spec: no command specified")
    ).cannot_start
    assert not pod(state=waiting("CreateContainerError", "context deadline exceeded")).cannot_start
    assert pod(state=waiting("ErrImagePull", "not found")).cannot_start
    assert not pod(state=waiting("ErrImagePull", "pull QPS exceeded")).cannot_start


@pytest.fixture
def unresponsive_kubeconfig(tmp_path):
    """Yield the path of a kubeconfig for a server that never responds."""
    with socket.create_server(("127.0.0.1", 0)) as silent:
        cluster = {"name": "a", "cluster": {"server": f"http://127.0.0.1:{silent.getsockname()[1]}"}}
        context = {"name": "a", "context": {"cluster": "a"}}
        config = {"current-context": "a", "clusters": [cluster], "contexts": [context]}
        (tmp_path / "config").write_text(json.dumps(config))
        yield str(tmp_path / "config")


def test_a_silent_api_server_holds_up_one_caller_at_a_time(unresponsive_kubeconfig, monkeypatch):
    monkeypatch.setattr(client, "READ_TIMEOUT_S", 2)
    call = partial(client.KubernetesClient(unresponsive_kubeconfig).call, "GET", "/api")
    outcomes = [*run_concurrently(call), *run_concurrently(*[call] * 6)]
    assert Counter(map(type, outcomes)) == {client.KubernetesTimeout: 2, RuntimeUnavailable: 5}


def test_a_log_read_that_times_out_does_not_fail_other_calls_fast(unresponsive_kubeconfig, monkeypatch):
    monkeypatch.setattr(client, "READ_TIMEOUT_S", 0.3)
    workloads = KubernetesWorkloads(ClusterConfig("a", "b", "c", "d", kubeconfig=unresponsive_kubeconfig))
    pod = Pod(ref=PodRef(Owner("session", "a", "")), uid="1", created_at=timezone.now())
    logs = partial(workloads.logs, pod, 1)
    assert set(map(type, [*run_concurrently(logs), *run_concurrently(logs, logs, workloads.list)])) == {
        client.KubernetesTimeout
    }


def test_a_list_of_networks_never_opens_link_local_or_cluster_ranges():
    blocks = egress.ip_blocks(
        ("10.0.0.0/8", "169.254.0.0/24", "128.0.0.0/1", "10.96.1.0/24"), ["10.96.0.0/12"]
    )
    assert blocks == [
        {"cidr": "10.0.0.0/8", "except": ["10.96.0.0/12"]},
        {"cidr": "128.0.0.0/1", "except": ["169.254.0.0/16", "168.63.129.16/32"]},
    ]


@on_kubernetes
def test_a_pod_that_the_cluster_refuses_fails_the_environment(api, runtime, settings):
    environment = runtime.settle(api.environment(), "active")
    settings.KUBERNETES = settings.KUBERNETES | {"runtime_class": "absent"}
    current.workloads.cache_clear()
    environment.do("restart")
    assert 'RuntimeClass "absent" not found' in runtime.settle(environment, "failed")["reason"]


@on_kubernetes
@pytest.mark.parametrize(
    ("image", "cause"), [("nowhere/nothing:1", "ErrImagePull|BackOff"), ("NO:NO:", "Invalid")]
)
def test_a_wrong_image_fails_until_it_is_fixed_and_retried(api, runtime, image, cause):
    environment = runtime.settle(api.environment({"image": image}), "failed")
    assert image in environment["reason"]
    assert any(word in environment["reason"] for word in cause.split("|"))
    assert status_and_code(api.post(f"{environment.path}:ensure")) == (409, "environment_failed")
    assert not runtime.pod(environment)
    environment.patch(template=api.template()["name"])
    environment.do("retry")
    assert runtime.settle(environment, "active").states() == ["starting", "failed", "starting", "active"]


@on_kubernetes
def test_a_registry_that_is_busy_fails_no_start(api, runtime, stand_in, settings):
    class Busy(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_error(503)

    with HTTPServer(("127.0.0.1", 0), Busy) as server:
        Thread(target=server.handle_request, daemon=True).start()
        settings.HELPER_IMAGE = f"127.0.0.1:{server.server_port}/{'long' * 20}@sha256:{'0' * 64}"
        environment = api.environment()
        runtime.reconcile_until(environment, lambda: "cannot be pulled" in environment["reason"])
    assert (environment["status"], "503 Service Unavailable" in environment["reason"]) == ("starting", True)


@on_kubernetes
def test_a_private_image_needs_its_login_even_on_a_node_that_has_it(
    api, runtime, stand_in, tmp_path, settings
):
    with Registry(tmp_path) as registry:
        image, login = registry.image, LOGIN
        definition = {"image": image, "command": [], "files": {"index.html": "hello"}}
        assert "401" in runtime.settle(api.environment(definition), "failed")["reason"]
        environment = runtime.settle(api.environment({**definition, "registry_auth": login}), "active")
        # The node has the image now, and would start it for anyone who lets it use its cache.
        assert "401" in runtime.settle(api.environment(definition), "failed")["reason"]
        as_service = {"services": [{"name": "db", "image": image}]}
        assert "401" in runtime.settle(api.environment(as_service), "failed")["reason"]
    (pod,) = owned_objects(runtime, "pods", environment)
    policies = {each["image"]: each["imagePullPolicy"] for each in pod["spec"]["initContainers"]}
    assert policies == {image: "Always", settings.HELPER_IMAGE: "IfNotPresent"}
    assert login["password"] not in json.dumps(owned_objects(runtime, "pods", environment))


@on_kubernetes
def test_helpers_and_apps_need_no_more_than_busybox(api, runtime, settings, busybox):
    settings.HELPER_IMAGE = BUSYBOX
    source, target = (api.environment({"image": BUSYBOX, "command": HTTPD}, name=name) for name in "ab")
    runtime.settle(source, "active").do("publish", to="b")
    # The source's reconciles install the guest, unless an earlier test has.
    runtime.reconcile_until(source, lambda: api.all("snapshots", state="ready"))
    assert runtime.settle(target, "active")["publication"]["state"] == "done"
    target.delete()
    runtime.settle(target, "deleted")


@on_kubernetes
def test_an_api_server_that_answers_500_changes_no_state(api, runtime, proxy):
    active, starting = runtime.settle(api.environment(), "active"), api.environment()
    before = list(Environment.objects.order_by("pk").values())
    with proxy.failing("error"):
        for environment in (active, starting):
            with pytest.raises(RuntimeUnavailable):
                reconcile(environment.id, "test")
        for response in (
            api.post(f"{active.path}:failure"),
            api.post(f"{starting.path}:ensure"),
            api.get("pods"),
        ):
            assert status_and_code(response) == (503, "runtime_unavailable")
            assert response.headers["Retry-After"]
        calls = len(proxy.calls)
        assert active.do("ensure")["upstream"]
        assert len(proxy.calls) == calls
    assert list(Environment.objects.order_by("pk").values()) == before


@on_kubernetes
def test_the_pods_view_is_one_list_call(api, runtime, proxy):
    for _ in range(2):
        runtime.settle(api.environment(), "active")
    proxy.calls.clear()
    assert len(api.all("pods")) == 2
    assert [method for method, _ in proxy.calls] == ["GET"]


@on_kubernetes
def test_kimo_uses_every_verb_of_its_role(api, runtime, proxy, monkeypatch):
    """Every test runs under this Role, so the other tests show that Kimo needs no further verb."""
    monkeypatch.setattr(events, "STALLED_AFTER", timedelta())
    environment = runtime.settle(api.environment(), "active")
    api.read(f"{environment.path}/logs")
    with closing(current.workloads().watch()) as notices:
        next(notices), environment.delete(), reconcile(environment.id, "test"), next(notices)
    runtime.settle(environment, "deleted")
    current.workloads().list_attachments()
    template = api.template(pool_size=1, pool_for="instances")
    runtime.fill_pools(1)
    instance = runtime.settle(api.instance(template=template["name"]), "Running")
    runtime.output(instance, "true")
    instance.do("restart")
    runtime.settle(instance, "Running").delete()
    runtime.settle(instance, "Deleted")
    runtime.session(api).do("pause")
    volume = runtime.settle(api.volume(), "available")
    volume.delete(), runtime.settle(volume, "deleted")
    verbs = {"POST": ["create"], "PATCH": ["create", "patch"], "PUT": ["update"]}
    verbs |= {"DELETE": ["delete"], "WATCH": ["watch"]}
    used = {("pods/exec", "create")}  # Newer API servers ask for this too, though a WebSocket is a GET.
    used |= {("serviceaccounts/token", "create")}  # The meter uses this, in a process of its own.
    for method, path in (call for call in proxy.calls if f"/{runtime.namespace.name}/" in call[1]):
        resource, *rest = path.partition(f"/{runtime.namespace.name}/")[2].split("/")
        used |= {
            ("/".join([resource, *rest[1:]]), verb) for verb in verbs.get(method, ["get" if rest else "list"])
        }
    used -= {("pods/resize", "create"), ("pods/ephemeralcontainers", "create")}  # Only an apply can create.
    (role,) = runtime.namespace.get("roles")
    assert used == {
        (each, verb) for rule in role["rules"] for each in rule["resources"] for verb in rule["verbs"]
    }


@on_kubernetes
def test_two_installations_share_a_namespace(api, runtime):
    ours = runtime.settle(api.environment(), "active")
    runtime.namespace.kubectl(
        "label", "pod", f"kimo-{ours.id}-0", "kimo.dev/installation=other", "--overwrite"
    )
    assert current.workloads().list() == []
    runtime.namespace.kubectl("delete", "pod", f"kimo-{ours.id}-0")
