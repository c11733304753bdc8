"""The two runtimes, for tests that play the part of Kimo's background processes themselves."""

import signal
import subprocess
import sys

from environments.runtime import current
from environments.workspaces.models import Environment
from environments.workspaces.reconciler import reconcile
from kimo.core.orphans import die_with_parent
from tests.support.waiting import eventually


class Runtime:
    def settle(self, environment, status):
        """Reconcile until it has this status, with nothing left to do."""

        def is_settled():
            reconcile(environment.id, "test")
            row = Environment.objects.get(pk=environment.id)
            assert (row.state, row.due_at) == (status, None), (row.reason, row.last_logs)
            return True

        eventually(is_settled)
        return environment

    def reconcile_until(self, environment, condition):
        return eventually(lambda: reconcile(environment.id, "test") or condition())

    def pod(self, environment, role="main"):
        return next((pod for pod in current.workloads().list(environment.id) if pod.ref.role == role), None)

    def revisions(self, environment):
        """What the volume holds of its workspace, or None on a cluster whose volume is out of reach."""
        return sorted(path.name for path in self.store.glob(f"v1/{environment.id}/*")) if self.store else None

    def lose_pod(self, environment):
        current.workloads().delete(self.pod(environment), force=True)
        eventually(lambda: not self.pod(environment))


class LocalRuntime(Runtime):
    name = "local"

    def __init__(self, home):
        self.store, self.environ = home.workspaces, {"KIMO_RUNTIME": "local"}
        command = [sys.executable, "-m", "kimo", "serve", "node"]
        self.node = subprocess.Popen(command, preexec_fn=die_with_parent(signal.SIGTERM))
        eventually(home.node_socket.exists, 120)

    def configure(self, settings):
        settings.RUNTIME = "local"

    def close(self):
        self.node.terminate()
        self.node.wait()


class KubernetesRuntime(Runtime):
    name = "kubernetes"

    def __init__(self, namespace):
        self.namespace, self.store, self.environ = namespace, namespace.store, namespace.settings()

    def configure(self, settings, kubeconfig=None):
        place = {"kubeconfig": str(kubeconfig or self.namespace.kubeconfig), "namespace": self.namespace.name}
        settings.RUNTIME, settings.KUBERNETES = "kubernetes", settings.KUBERNETES | place

    def close(self):
        self.namespace.delete()
