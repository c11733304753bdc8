"""What the API server admits to the workloads' namespace, with the chart's default Pod Security."""

import json

import pytest

from kimo.core.db.ids import random_label
from tests.cluster.cluster import helm
from tests.deploy.test_values import REQUIRED_VALUES
from tests.support.release import remove_release
from tests.support.waiting import eventually

CONFINED = {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}}
POD_SECURITY = {"runAsNonRoot": True, "runAsUser": 1000, "seccompProfile": {"type": "RuntimeDefault"}}
ROOT_USER = {"runAsUser": 0, "runAsNonRoot": False}
MAY_CHOWN = {"capabilities": {"drop": ["ALL"], "add": ["CHOWN"]}}


@pytest.fixture(scope="module")
def refusal(cluster):
    """Return a function that tries to create a pod, and returns the API server's refusal or ""."""
    name = f"kimo-test-{random_label(6)}"
    files = [f"--show-only=templates/{each}.yaml" for each in ("namespaces", "admission")]
    cluster.kubectl("apply", "-f-", stdin=helm("template", REQUIRED_VALUES, f"-n{name}", *files))

    def try_pod(security, *, role="main", init=None, **spec):
        container = {"name": "main", "image": "none", "securityContext": CONFINED | security}
        containers = {"containers": [container]}
        if init:
            main = container | {"securityContext": CONFINED}
            containers = {"containers": [main], "initContainers": [container | {"name": init}]}
        metadata = {"name": "trial", "labels": {"kimo.dev/role": role}}
        spec = {"securityContext": POD_SECURITY} | containers | spec
        pod = json.dumps({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec})
        try:
            cluster.kubectl("create", "--dry-run=server", f"-n{name}-workloads", "-f-", stdin=pod)
        except RuntimeError as error:
            return str(error)
        return ""

    try:
        eventually(lambda: "Root needs" in try_pod(ROOT_USER))
        yield try_pod
    finally:
        remove_release(cluster, name)


def test_a_pod_that_shares_the_nodes_users_is_held_to_restricted(refusal):
    assert refusal({}) == ""
    assert "Root needs" in refusal(ROOT_USER, init="files")
    assert "Root needs" in refusal({}, securityContext={"seccompProfile": {"type": "RuntimeDefault"}})
    assert "Capabilities and setuid" in refusal(MAY_CHOWN)
    assert "Capabilities and setuid" in refusal({"allowPrivilegeEscalation": True})
    assert "seccomp profile" in refusal({}, securityContext={"runAsNonRoot": True})
    assert "volume is of a type" in refusal({}, volumes=[{"name": "a", "nfs": {"server": "a", "path": "/"}}])


def test_root_is_admitted_in_a_user_namespace_and_in_kimos_own_containers(refusal):
    assert refusal(ROOT_USER | MAY_CHOWN | {"allowPrivilegeEscalation": True}, hostUsers=False) == ""
    assert refusal(ROOT_USER | MAY_CHOWN, init="chown") == ""
    assert refusal(ROOT_USER | MAY_CHOWN, role="helper") == ""
    assert "Capabilities and" in refusal({"capabilities": {"drop": ["ALL"], "add": ["MKNOD"]}}, role="helper")
    assert "PodSecurity" in refusal({}, hostUsers=False, volumes=[{"name": "a", "hostPath": {"path": "/a"}}])
