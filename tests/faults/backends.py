"""Reads and disrupts each runtime directly, without going through Kimo."""

import socket
import threading
from contextlib import ExitStack, closing, contextmanager, suppress
from typing import NamedTuple

import psutil

from environments.runtime.local.workloads import LocalWorkloads
from environments.runtime.workloads import RuntimeUnavailable
from kimo.core.db.ids import random_label


class RuntimeObject(NamedTuple):
    kind: str
    owner: str
    role: str = "main"


class LocalBackend:
    """The local runtime, whose node process also has the role of the API server."""

    dead_nodes = ()

    def __init__(self, fleet):
        self.fleet, self.node = fleet, LocalWorkloads(fleet.home.node_socket)
        self.store, self.owners, self.stopping = fleet.home.workspaces, {}, threading.Event()
        threading.Thread(target=self._track_owners, daemon=True).start()

    def close(self):
        self.stopping.set()

    def list_objects(self):
        return [
            *(RuntimeObject("Pod", pod.ref.owner.id, pod.ref.role) for pod in self.node.list()),
            *(RuntimeObject("Deployment", ref.owner.id) for ref in self.node.list_attachments()),
            *(RuntimeObject("Disk", folder.name) for folder in self.store.with_name("volumes").glob("*")),
        ]

    def delete_pods(self, rng):
        with suppress(RuntimeUnavailable):
            for pod in random_few(self.node.list(), rng):
                self.node.delete(pod, force=rng.random() < 0.3)

    def kill_node(self):
        self.fleet.kill(self.fleet.replicas["node"][0])

    @contextmanager
    def unreachable(self, rng):
        node = psutil.Process(self.fleet.running_process(self.fleet.replicas["node"][0]).pid)
        node.suspend()
        try:
            yield
        finally:
            with suppress(psutil.NoSuchProcess):
                node.resume()

    def delete_dead_nodes(self):
        pass

    def _track_owners(self):
        while not self.stopping.wait(0.1):
            with suppress(RuntimeUnavailable), closing(self.node.watch()) as events:
                for event in events:
                    self.owners |= {pod.uid: pod.ref.owner.id for pod in event.pods}
                    if self.stopping.is_set():
                        return


class KubernetesBackend:
    """The test cluster. Faults kill and replace a second node, since other tests need the first."""

    KINDS = "pods,deployments,replicasets,services,networkpolicies,secrets,persistentvolumeclaims"
    KIMO_SELECTOR = "--selector=kimo.dev/owner"

    def __init__(self, fleet):
        self.fleet, self.namespace, self.cluster = fleet, fleet.namespace, fleet.namespace.cluster
        self.store, self.owners, self.dead_nodes, self.subnets = self.namespace.store, {}, [], ExitStack()
        self._add_node()

    def close(self):
        self._kill_second_node()
        self.delete_dead_nodes()
        self.subnets.close()

    def list_objects(self):
        found = (
            (each["kind"], each["metadata"]["labels"])
            for each in self.namespace.get(self.KINDS, self.KIMO_SELECTOR)
        )
        return [
            RuntimeObject(
                kind.replace("PersistentVolumeClaim", "Disk"),
                labels["kimo.dev/owner"],
                labels["kimo.dev/role"],
            )
            for kind, labels in found
        ]

    def delete_pods(self, rng):
        if names := random_few(
            self.namespace.kubectl("get", "pods", self.KIMO_SELECTOR, "-oname").split(), rng
        ):
            self.namespace.kubectl("delete", *names, "--wait=false", "--ignore-not-found")

    def kill_node(self):
        self.delete_dead_nodes()  # Kubernetes evicts nothing while most nodes are down.
        self._kill_second_node()
        self._add_node()

    def unreachable(self, rng):
        return rng.choice([self.fleet.api_server.refusing, self.fleet.api_server.silent])()

    def delete_dead_nodes(self):
        while self.dead_nodes:
            self.cluster.kubectl("delete", "node", self.dead_nodes.pop())

    def _add_node(self):
        self.second_node = f"node-{random_label(4)}"
        self.cluster.add_node(self.second_node)

    def _kill_second_node(self):
        """Kill the second node, and keep its subnet reserved.

        Otherwise the addresses of its pods could lead into another test cluster.
        """
        sockets = psutil.Process(self.cluster.processes[self.second_node].pid).net_connections("unix")
        (subnet,) = {each.laddr for each in sockets if each.laddr.startswith("@stand-in-node")}
        self.cluster.kill(self.second_node)
        self.dead_nodes.append(self.second_node)
        with suppress(OSError):
            self.subnets.enter_context(socket.socket(socket.AF_UNIX)).bind(subnet.replace("@", "\0"))


def random_few(pods, rng):
    return rng.sample(pods, min(len(pods), rng.randint(1, 5)))
