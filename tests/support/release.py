"""Installs the chart with Helm, and runs its pods as processes of this machine.

A stand-in node gives a pod no network, so the release's own pods are kept off every node. What runs in their
place is read back from the API server. Only addresses and folders are changed.
"""

import base64
import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

from kimo.core.db.ids import random_label
from tests.cluster.cluster import Namespace, helm
from tests.support.claims import storage_class
from tests.support.fleet import Fleet, ProcessSpec, Replica
from tests.support.s3 import s3_server
from tests.support.waiting import eventually

ENTRYPOINT = Path(sys.executable).with_name("kimo")
NO_NODE = {"kimo.dev/test": "no-node-has-this"}
METRICS_TOKEN = "metrics-" + random_label(20)
SETTINGS = {
    "KIMO_LOG_LEVEL": "info",
    "KIMO_SWEEP_S": "1h",  # The sweep never runs, so no test passes because of it.
    "KIMO_TIERS": "0.1:512:256",
    "KIMO_FORCE_DELETE_AFTER_S": 2,
    "KIMO_WEBHOOK_ALLOWED_NETWORKS": "127.0.0.1/32",
}


class Release(Fleet):
    """An installed Helm release. `pods` maps each process's name to its pod spec."""

    def __init__(self, folder, cluster):
        super().__init__(folder)
        self.cluster, self.name, self.pods = cluster, f"kimo-test-{random_label(6)}", {}
        self.values = {
            "image": "localhost/kimo:test",
            "publicUrl": self.origin,
            "domain": "workloads.localhost",
            "trustedProxies": ["127.0.0.1/32"],
            "settings": SETTINGS,
            "stop": {"delay": 3},
            "processes": {"egress": {"replicas": 0}},  # It would take this machine's ports 53, 80 and 443.
            "nodeSelector": NO_NODE,
            "meter": {"nodeSelector": NO_NODE},
            "builds": {"enabled": True},
        }

    def __enter__(self):
        with ExitStack() as running:
            running.callback(self._remove)
            objects = running.enter_context(s3_server(self.subfolder("s3")))
            store = self.cluster.folder / f"volumes/{self.name}-workloads/kimo-workspaces"
            shared = running.enter_context(storage_class(self.cluster, store, mode="ReadWriteMany"))
            self.values["workloads"] = {"workspaces": {"storageClass": shared}}
            server = self.cluster.kubectl("config", "view", "--minify", "-ojsonpath={..server}")
            self.api_port = int(server.rpartition(":")[2])
            super().__enter__()
            running.enter_context(self.running)
            self._prepare(objects)
            self.notes = self.helm("install")
            self.first_setup = (self.setup_log, self.deployed_during_setup)
            self.namespace = Namespace(self.cluster, f"{self.name}-workloads", self.name)
            self.start(*map(self._deployment_spec, self.get("deployments")), self._meter_spec())
            self.running = running.pop_all()
        return self

    def subfolder(self, name):
        (self.folder / name).mkdir(exist_ok=True)
        return self.folder / name

    def get(self, kind, *arguments, namespace=None):
        where = f"--namespace={namespace or self.name}"
        found = json.loads(self.cluster.kubectl("get", kind, *arguments, where, "-ojson"))
        return found.get("items", found)

    def helm(self, verb, **changes):
        """Run a Helm command and the hook jobs that it waits for, and return its output.

        Records the last job's log, and the Deployments that existed when it ended.
        """
        where, kubeconfig = f"--namespace={self.name}", self.cluster.kubeconfig
        pending = ("-ljob-name", "--field-selector=status.phase=Pending")
        with ThreadPoolExecutor(1) as thread:
            helm_call = thread.submit(helm, verb, self.values | changes, where, kubeconfig=kubeconfig)
            while (
                found := eventually(lambda: helm_call.done() or self.get("pods", *pending), 120)
            ) is not True:
                self._run_job(*found)
            return helm_call.result()

    def execute(self, name, *arguments):
        """Return the output of the equivalent of `kubectl exec deploy/kimo-<name> -- kimo <arguments>`."""
        done = self._run([ENTRYPOINT, *arguments], self.replicas[name][0])
        assert done.returncode == 0, done
        return done.stdout

    def _run(self, command, replica):
        return subprocess.run(
            command, env=self._environ(replica), capture_output=True, text=True, timeout=120
        )

    def _prepare(self, objects):
        """Create the namespace and the Secret, as an operator does before installing."""
        levels = {f"pod-security.kubernetes.io/{mode}": "restricted" for mode in ("enforce", "warn")}
        given = ("KIMO_DATABASE_URL", "KIMO_REDIS_URL", "KIMO_SECRET_KEY", "KIMO_API_KEY")
        secrets = {name: self.settings[name] for name in given}
        secrets |= {"KIMO_METRICS_TOKEN": METRICS_TOKEN, "KIMO_ADMIN_PASSWORD": random_label(20)}
        items = [
            {"kind": "Namespace", "metadata": {"name": self.name, "labels": levels}},
            {
                "kind": "Secret",
                "metadata": {"name": "kimo", "namespace": self.name},
                "stringData": secrets | objects,
            },
        ]
        manifests = "\n".join(json.dumps({"apiVersion": "v1", **item}) for item in items)
        self.cluster.kubectl("create", "-f-", stdin=manifests)

    def _run_job(self, pod):
        where, phase = f"--namespace={self.name}", "Failed"
        try:
            spec = self._spec(pod["spec"], self.name)
            job = self._run(spec.command, Replica(spec, self.folder / spec.name))
            self.setup_log, self.deployed_during_setup = job.stdout + job.stderr, self.get("deployments")
            print(self.setup_log)
            phase = "Failed" if job.returncode else "Succeeded"
        finally:
            if phase == "Failed":  # Otherwise Helm would wait for retries.
                no_retries = '{"spec": {"backoffLimit": 0}}'
                self.cluster.kubectl(
                    "patch", "job", pod["metadata"]["labels"]["job-name"], where, "-p", no_retries
                )
            status = ("--subresource=status", "-p", json.dumps({"status": {"phase": phase}}))
            self.cluster.kubectl("patch", "pod", pod["metadata"]["name"], where, *status)

    def _deployment_spec(self, deployment):
        """Return a Deployment's process spec, read from a pod so that Pod Security must have admitted it."""
        selector = ",".join(map("=".join, deployment["spec"]["selector"]["matchLabels"].items()))
        pod, *_ = eventually(lambda: self.get("pods", f"-l{selector}"))
        return self._spec(pod["spec"], self.name, deployment["spec"]["replicas"])

    def _meter_spec(self):
        (daemons,) = self.get("daemonsets", namespace=(namespace := f"{self.name}-meter"))
        spec = self._spec(daemons["spec"]["template"]["spec"], namespace)
        port = self.get("node", "node-1")["status"]["daemonEndpoints"]["kubeletEndpoint"]["Port"]
        (token := self.folder / "kubelet-token").write_text(self.cluster.token(namespace, "kimo-meter"))
        assert spec.environ["KIMO_KUBELET_TOKEN_FILE"] == "/var/run/kimo/token"
        spec.environ |= {"KIMO_KUBELET_URL": f"https://127.0.0.1:{port}"}
        spec.environ |= {"KIMO_KUBELET_TOKEN_FILE": str(token)}
        return spec

    def _spec(self, pod, namespace, replicas=1):
        (container,) = pod["containers"]
        self.pods[name := container["name"]] = pod
        environ = container_environ(self.cluster, namespace, container)
        addresses = {
            "KIMO_BIND": "127.0.0.1",
            "KIMO_WEB_ADDRESS": self.settings["KIMO_WEB_ADDRESS"],
            "KIMO_METER_URL": f"http://127.0.0.1:{self.port}",
        }
        environ |= {name: value for name, value in addresses.items() if name in environ}
        if pod.get("automountServiceAccountToken", True):
            token = self.cluster.token(namespace, pod["serviceAccountName"])
            environ["KUBECONFIG"] = str(self.namespace.write_kubeconfig(name, self.namespace.server, token))
        else:
            environ["KUBECONFIG"] = str(self.folder / "no-credentials")
        writable = {mount["mountPath"] for mount in container["volumeMounts"]}

        def replica_environ(replica):
            folders = {
                name: f"{replica.folder}{value}" for name, value in environ.items() if value in writable
            }
            assert "KIMO_HOME" in folders
            return folders | {"KIMO_PROBE_PORT": str(replica.port)}

        readiness = container.get("readinessProbe", {}).get("httpGet", {}).get("path")
        return ProcessSpec(
            name, [ENTRYPOINT, *container["args"]], environ, replicas, replica_environ, readiness
        )

    def _remove(self):
        remove_release(self.cluster, self.name)


def container_environ(cluster, namespace, container):
    """Return the environment that a kubelet would give the container."""
    listed = cluster.kubectl("get", "secrets", "--field-selector=type=Opaque", f"-n{namespace}", "-ojson")
    secrets = {
        secret["metadata"]["name"]: {
            key: base64.b64decode(value).decode() for key, value in secret["data"].items()
        }
        for secret in json.loads(listed)["items"]
    }
    fields = {"spec.nodeName": "node-1", "status.hostIP": "127.0.0.1", "status.podIP": "127.0.0.1"}
    environ = {}
    for source in (each["secretRef"] for each in container.get("envFrom", ())):
        environ |= secrets.get(source["name"], {}) if source.get("optional") else secrets[source["name"]]
    for variable in container["env"]:
        match variable.get("valueFrom"):
            case {"secretKeyRef": {"name": secret, "key": key}}:
                value = secrets[secret][key]
            case {"fieldRef": {"fieldPath": path}}:
                value = fields[path]
            case _:
                value = variable.get("value", "").replace("$$", "$")
        environ[variable["name"]] = value
    return environ


def remove_release(cluster, namespace):
    """Delete the namespaces and cluster-wide objects of the release in this namespace, without waiting."""
    now = ("--wait=false", "--ignore-not-found")
    namespaces = (namespace + ending for ending in ("", "-workloads", "-builds", "-meter"))
    cluster.kubectl("delete", "namespace", *namespaces, *now)
    roles = (f"{namespace}-kimo", f"{namespace}-kimo-meter")
    cluster.kubectl("delete", "clusterrole,clusterrolebinding", *roles, *now)
    policy = "validatingadmissionpolicy,validatingadmissionpolicybinding"
    cluster.kubectl("delete", policy, f"{namespace}-workloads-restricted", *now)
