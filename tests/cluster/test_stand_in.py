"""The stand-in node behaves as the other tests assume."""

import json
import socket

import pytest

from kimo.core.db.ids import random_label
from tests.cluster.node.images import BUSYBOX, HOST_PYTHON
from tests.support.waiting import eventually


@pytest.fixture
def kubectl(stand_in):
    yield stand_in.kubectl
    stand_in.kubectl("delete", "pods,services,configmaps", "-ltest=stand-in", "--wait=false")


def create(kubectl, kind, **fields):
    name = f"x{random_label(8)}"
    metadata = {"name": name, "labels": {"test": "stand-in", "name": name}}
    kubectl(
        "create", "-f-", stdin=json.dumps({"apiVersion": "v1", "kind": kind, "metadata": metadata, **fields})
    )
    return name


def pod(kubectl, *containers, **spec):
    containers = [
        {"name": f"c{index}", "image": HOST_PYTHON, **each} for index, each in enumerate(containers)
    ]
    base = {
        "containers": containers,
        "automountServiceAccountToken": False,
        "terminationGracePeriodSeconds": 1,
    }
    return create(kubectl, "Pod", spec=base | spec)


def field(kubectl, name, path):
    return kubectl("get", name, f"-ojsonpath={{{path}}}")


def test_an_unsupported_field_fails_the_pod(kubectl):
    name = pod(kubectl, {"command": ["true"], "livenessProbe": {"tcpSocket": {"port": 1}}})
    assert "spec.containers.livenessProbe" in eventually(
        lambda: field(kubectl, f"pod/{name}", ".status.message")
    )


def test_pod_security_is_enforced(kubernetes_runtime, cluster):
    with pytest.raises(RuntimeError, match="violates PodSecurity"):
        pod(kubernetes_runtime.namespace.kubectl, {"command": ["true"]}, hostPID=True)


def test_exec_and_volumes_work_in_a_busybox_image(kubectl, busybox):
    volumes = [{"name": "c", "configMap": {"name": create(kubectl, "ConfigMap", data={"a": "b"})}}]
    volumes.append({"name": "e", "emptyDir": {}})
    mounts = [{"name": name, "mountPath": f"/{name}"} for name in "ce"]
    writer = {"command": ["sh", "-c", "echo shared >/e/file; sleep 600"], "volumeMounts": mounts}
    name = pod(
        kubectl,
        {"image": BUSYBOX, "command": ["sleep", "600"], "volumeMounts": mounts},
        writer,
        volumes=volumes,
    )
    kubectl("wait", "--for=condition=Ready", f"pod/{name}")
    script = "cat /c/a - /e/file; ! which python3"
    assert (
        eventually(lambda: kubectl("exec", "-i", name, "--", "sh", "-ec", script, stdin="!")) == "b!shared\n"
    )
    with pytest.raises(RuntimeError, match="exit code 7"):
        kubectl("exec", name, "--", "sh", "-c", "exit 7")


def test_a_node_port_leads_to_a_ready_pod(kubectl):
    server = {"command": ["python3", "-m", "http.server", "8000"], "ports": [{"containerPort": 8000}]}
    name = pod(kubectl, server | {"readinessProbe": {"tcpSocket": {"port": 8000}, "periodSeconds": 1}})
    service = create(
        kubectl, "Service", spec={"type": "NodePort", "selector": {"name": name}, "ports": [{"port": 8000}]}
    )
    port = int(field(kubectl, f"service/{service}", ".spec.ports[0].nodePort"))

    def answers():
        with socket.create_connection(("127.0.0.1", port), timeout=5) as connection:
            connection.sendall(b"GET / HTTP/1.0\r\n\r\n")
            return connection.recv(12) == b"HTTP/1.0 200"

    eventually(answers)


def test_a_pod_is_resized_in_place(kubectl):
    name = pod(kubectl, {"command": ["sleep", "600"], "resources": {"limits": {"cpu": "500m"}}})
    kubectl("wait", "--for=condition=Ready", f"pod/{name}")
    resources = {"limits": {"cpu": "10m"}, "requests": {"cpu": "10m"}}
    patch = {"spec": {"containers": [{"name": "c0", "resources": resources}]}}
    kubectl("patch", "pod", name, "--subresource=resize", "-p", json.dumps(patch))
    eventually(
        lambda: field(kubectl, f"pod/{name}", ".status.containerStatuses[0].resources.limits.cpu") == "10m"
    )
