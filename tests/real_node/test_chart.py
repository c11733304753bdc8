"""Kimo's image and the chart's small profile, installed by Helm and run by the kubelet.

This file's name sorts first, so that no `kimo up` of the other tests shares the node with it.
"""

import base64
import json
import subprocess
import tarfile
from contextlib import contextmanager

import httpx
import pytest

from tests.cluster.cluster import helm
from tests.cluster.real_node import SERVERS_IMAGE
from tests.real_node import kimo_image
from tests.support.api import LOOPBACK_OPTIONS, Api, Environment
from tests.support.egress import check_outcomes, summarize
from tests.support.waiting import ROOT, SLOWNESS, eventually

ORIGIN = "http://localhost:8080"


def read_user_ids(archive):
    """Return the id of each account in a root file system, by name."""
    with tarfile.open(archive) as root:
        lines = root.extractfile("./etc/passwd").read().decode().splitlines()
    return {fields[0]: int(fields[2]) for fields in (line.split(":") for line in lines)}


@pytest.fixture
def installed(cluster):
    """Install the profile. Only the images and the probes' timeouts differ from its own values."""
    users = read_user_ids(cluster.machine / "servers.tar")
    servers = {name: {"image": SERVERS_IMAGE, "user": users[name]} for name in ("postgres", "valkey")}
    values = {"image": kimo_image.push(cluster.machine), "bundled": servers}
    values["probes"] = {"timeout": 60, "startup": 1800}
    options = ("-nkimo", "--create-namespace", f"--values={ROOT}/deploy/chart/values-small.yaml")
    try:
        helm("install", values, *options, "--wait", "--timeout=40m", kubeconfig=cluster.kubeconfig)
        yield
    finally:
        print(cluster.kubectl("get", "pods", "--all-namespaces"))
        helm("uninstall", None, "-nkimo", kubeconfig=cluster.kubeconfig)
        cluster.kubectl("delete", "namespace", "kimo", "kimo-workloads", "kimo-meter", "--ignore-not-found")


@contextmanager
def port_forward(cluster):
    command = [cluster.programs / "kubectl", f"--kubeconfig={cluster.kubeconfig}", "-nkimo", "port-forward"]
    with subprocess.Popen(
        [*command, "service/kimo-gateway", "8080:80"], stdout=subprocess.DEVNULL
    ) as process:
        try:
            yield
        finally:
            process.kill()


def test_the_small_profile_goes_from_helm_install_to_a_woken_demo_and_a_charged_second(installed, cluster):
    secret = json.loads(cluster.kubectl("get", "secret", "kimo-generated", "-nkimo", "-ojson"))["data"]
    api = Api(ORIGIN, base64.b64decode(secret["KIMO_API_KEY"]).decode())
    with port_forward(cluster), httpx.Client(timeout=30 * SLOWNESS, **LOOPBACK_OPTIONS) as client:
        demo = Environment(api, eventually(lambda: api.all("environments", name="demo"))[0])
        visit = lambda: client.get(ORIGIN, headers={"Host": httpx.URL(demo.url).netloc.decode()})  # noqa: E731
        eventually(lambda: visit().is_success, 90)
        demo.do("suspend")
        eventually(lambda: not demo.pods())

        assert "Note" in eventually(lambda: visit().raise_for_status().text)
        assert demo.states()[-3:] == ["suspended", "starting", "active"]
        eventually(lambda: demo.usage()["tier1.environment_s"] >= 1)
        assert client.get(f"{ORIGIN}/admin/login/").is_success
        assert api.session().becomes("running").start("whoami").becomes("succeeded")["stdout"] == "user\n"

        listed = api.session({"egress": ["site.test"]}).becomes("running")
        check_outcomes(listed.output, {"dns:secret.test": "unknown"})
        refused = ("secret.test", 53, "not_allowed")  # So the filter has known the pod through its Service.
        eventually(lambda: refused in summarize(api.all(f"{listed.path}/refusals")))

    pods = json.loads(cluster.kubectl("get", "pods", "-nkimo", "-ojson"))["items"]
    restarts = {
        each["name"]: each["restartCount"] for pod in pods for each in pod["status"]["containerStatuses"]
    }
    assert set(restarts.values()) == {0}, restarts
