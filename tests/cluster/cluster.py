"""Starts the test cluster, and prepares a namespace in it (or in any other) as an operator would."""

import json
import os
import signal
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

from kimo.core.child_processes import die_with_parent, signal_group
from kimo.core.db.ids import random_label
from kimo.stack import programs
from tests.support import bubblewrap
from tests.support.waiting import ROOT, SLOWNESS, eventually, free_port, process_number

PACKAGES = ("kubernetes-server=1.34", "kubernetes-client=1.34", "etcd", "openssl")
HELM = "kubernetes-helm=4"


def unavailable():
    """Return why the test cluster cannot run on this machine, or None if it can."""
    if sys.platform != "linux":
        return "The test cluster needs Linux"
    trial = [bubblewrap.path(), "--unshare-user", "--unshare-net", "--dev-bind", "/", "/", "true"]
    if subprocess.run(trial, capture_output=True).returncode:
        return "The test cluster needs unprivileged user namespaces"
    return None


def helm(verb, values, *options, kubeconfig=os.devnull, release="kimo"):
    """Run Helm, on Kimo's chart if there are values, and return its output. A warning raises too."""
    chart = (ROOT / "deploy/chart", "--values=-") if values else ()
    program = programs.fetch(HELM) / "helm"
    command = [program, verb, release, *chart, f"--kubeconfig={kubeconfig}", *options]
    done = subprocess.run(
        command, input=json.dumps(values), capture_output=True, text=True, timeout=360 * SLOWNESS
    )
    if done.returncode or done.stderr:
        raise RuntimeError(done.stderr)
    return done.stdout


class Cluster:
    """Any Kubernetes cluster, reached through an administrator's kubeconfig."""

    is_stand_in = False
    access_mode = "ReadWriteMany"

    def __init__(self, folder, kubeconfig):
        self.folder, self.kubeconfig, self.programs = Path(folder), kubeconfig, programs.fetch(*PACKAGES)

    def kubectl(self, *arguments, stdin=None):
        command = [
            self.programs / "kubectl",
            f"--kubeconfig={self.kubeconfig}",
            f"--cache-dir={self.folder}/cache",
        ]
        done = subprocess.run(
            [*command, *arguments], input=stdin, capture_output=True, text=True, timeout=90 * SLOWNESS
        )
        if done.returncode:
            raise RuntimeError(done.stderr)
        return done.stdout

    def token(self, namespace, account):
        return self.kubectl("create", "token", account, f"--namespace={namespace}", "--duration=12h").strip()

    def namespace(self):
        """Create and return a namespace, with permissions, for a Kimo that runs outside the cluster."""
        name = f"kimo-test-{random_label(6)}"
        workloads = {
            "namespace": name,
            "podSecurity": "baseline",
            "workspaces": {"accessMode": self.access_mode},
        }
        values = {"accessOnly": True, "workloads": workloads, "builds": {"enabled": True}}
        self.kubectl("apply", "-f-", stdin=helm("template", values, f"--namespace={name}"))
        return Namespace(self, name, name)


class TestCluster(Cluster):
    __test__ = False
    is_stand_in = True

    def __init__(self, folder, **delays):
        super().__init__(folder, Path(folder, "kubeconfig"))
        self.delays, self.processes = delays, {}

    def __enter__(self):
        try:
            script = Path(__file__).with_name("control-plane")
            # Each test process has its own range of node ports, above the local node's ports.
            first = 32000 + 70 * process_number()
            self._start(
                "control-plane", script, self.folder, free_port(consecutive=3), f"{first}-{first + 69}"
            )
            eventually((self.folder / "ready").exists, 90)
            self.add_node("node-1")
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        for name in reversed(list(self.processes)):
            self.kill(name)

    @contextmanager
    def with_node(self, name, **options):
        """Add a node for the duration of the block. Afterwards, delete it and uncordon node-1."""
        self.add_node(name, **options)
        try:
            yield
        finally:
            if name in self.processes:
                self.kill(name)
            self.kubectl("delete", "node", name, "--ignore-not-found")
            self.kubectl("uncordon", "node-1")

    def add_node(self, name, **overrides):
        options = [
            f"--{option.replace('_', '-')}={value}" for option, value in (self.delays | overrides).items()
        ]
        node = [
            sys.executable,
            "-m",
            "tests.cluster.node",
            self.folder,
            name,
            f"--bwrap={bubblewrap.path()}",
        ]
        self._start(name, *node, *options)
        eventually(lambda: not json.loads(self.kubectl("get", "node", name, "-ojson"))["spec"].get("taints"))

    def kill(self, name):
        process = self.processes.pop(name)
        signal_group(process.pid, signal.SIGKILL)
        process.wait()

    def _start(self, name, *command):
        self.folder.mkdir(parents=True, exist_ok=True)
        # The child shares this process's output, so a crash shows beside the first test that it fails.
        self.processes[name] = subprocess.Popen(
            list(map(str, command)),
            cwd=ROOT,
            env=os.environ | {"PATH": f"{self.programs}{os.pathsep}{os.environ['PATH']}"},
            start_new_session=True,
            preexec_fn=die_with_parent(signal.SIGTERM),
        )


class Namespace:
    """A workloads namespace that the chart made. `kubeconfig` has the rights of Kimo's ServiceAccount."""

    def __init__(self, cluster, name, release_namespace):
        self.cluster, self.name, self.release_namespace = cluster, name, release_namespace
        self.build_namespace = f"{release_namespace}-builds"
        if cluster.is_stand_in:
            self.kubectl("wait", "--for=jsonpath={.status.phase}=Bound", "pvc/kimo-workspaces")
        self.token = cluster.token(release_namespace, "kimo")
        view = json.loads(cluster.kubectl("config", "view", "--minify", "--flatten", "-ojson"))
        self.server = view["clusters"][0]["cluster"]
        self.kubeconfig = self.write_kubeconfig("direct", self.server)
        self.store = (
            cluster.folder / "volumes" / self.name / "kimo-workspaces" if cluster.is_stand_in else None
        )

    def kubectl(self, *arguments, stdin=None):
        return self.cluster.kubectl(f"--namespace={self.name}", *arguments, stdin=stdin)

    @contextmanager
    def applied(self, manifest):
        """Create the object for the duration of the block."""
        self.kubectl("apply", "-f-", stdin=json.dumps(manifest))
        try:
            yield
        finally:
            self.kubectl("delete", "-f-", stdin=json.dumps(manifest))

    def enforce(self, level):
        label = f"pod-security.kubernetes.io/enforce={level}"
        self.cluster.kubectl("label", "namespace", self.name, label, "--overwrite")

    def get(self, kind, *arguments):
        return json.loads(self.kubectl("get", kind, "-ojson", *arguments))["items"]

    def objects(self, owner_id):
        kinds = "deployments,replicasets,pods,services,networkpolicies,secrets"
        return self.get(kinds, f"-lkimo.dev/owner={owner_id}", "--all-namespaces")

    def write_kubeconfig(self, name, server, token=None):
        config = {
            "current-context": "kimo",
            "clusters": [{"name": "test", "cluster": server}],
            "users": [{"name": "kimo", "user": {"token": token or self.token}}],
            "contexts": [{"name": "kimo", "context": {"cluster": "test", "user": "kimo"}}],
        }
        path = self.cluster.folder / f"{self.name}-{name}.kubeconfig"
        path.write_text(json.dumps(config))
        return path

    def settings(self):
        return {
            "KIMO_RUNTIME": "kubernetes",
            "KUBECONFIG": str(self.kubeconfig),
            "KIMO_NAMESPACE": self.name,
            "KIMO_BUILD_NAMESPACE": self.build_namespace,
        }

    def delete(self):
        now = ("--wait=false", "--ignore-not-found")
        self.cluster.kubectl("delete", "namespace", self.name, self.build_namespace, *now)
        roles = (f"{self.release_namespace}-kimo", f"{self.release_namespace}-kimo-meter")
        self.cluster.kubectl("delete", "clusterrole,clusterrolebinding", *roles, *now)
