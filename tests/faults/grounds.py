"""What the fault run does to each runtime, and reads from it, behind Kimo's back."""

import socket
import threading
from contextlib import ExitStack, closing, contextmanager, suppress
from typing import NamedTuple

import psutil

from environments.runtime.local.workloads import LocalWorkloads
from environments.runtime.workloads import RuntimeUnavailable
from kimo.core.db.ids import random_label


class Thing(NamedTuple):
    kind: str
    owner: str
    role: str = "main"


class Machine:
    """The local node stands for the API server, too."""

    dead = ()

    def __init__(self, fleet):
        self.fleet, self.node = fleet, LocalWorkloads(fleet.home.node_socket)
        self.store, self.owners, self.stopping = fleet.home.workspaces, {}, threading.Event()
        threading.Thread(target=self._learn_owners, daemon=True).start()

    def close(self):
        self.stopping.set()

    def things(self):
        return [
            *(Thing("Pod", pod.ref.owner.id, pod.ref.role) for pod in self.node.list()),
            *(Thing("Deployment", ref.owner.id) for ref in self.node.list_attachments()),
            *(Thing("Disk", folder.name) for folder in self.store.with_name("volumes").glob("*")),
        ]

    def delete_pods(self, chance):
        with suppress(RuntimeUnavailable):
            for pod in some_of(self.node.list(), chance):
                self.node.delete(pod, force=chance.random() < 0.3)

    def kill_node(self):
        self.fleet.kill(self.fleet.copies["node"][0])

    @contextmanager
    def unreachable(self, chance):
        node = psutil.Process(self.fleet.running_process(self.fleet.copies["node"][0]).pid)
        node.suspend()
        try:
            yield
        finally:
            with suppress(psutil.NoSuchProcess):
                node.resume()

    def tidy(self):
        pass

    def _learn_owners(self):
        while not self.stopping.wait(0.1):
            with suppress(RuntimeUnavailable), closing(self.node.watch()) as notices:
                for notice in notices:
                    self.owners |= {pod.uid: pod.ref.owner.id for pod in notice.pods}
                    if self.stopping.is_set():
                        return


class Kubernetes:
    """The first node is spared, since other tests need it. A second is killed, and replaced by a new one."""

    KINDS = "pods,deployments,replicasets,services,networkpolicies,secrets,persistentvolumeclaims"
    OURS = "--selector=kimo.dev/owner"

    def __init__(self, fleet):
        self.fleet, self.namespace, self.cluster = fleet, fleet.namespace, fleet.namespace.cluster
        self.store, self.owners, self.dead, self.subnets = self.namespace.store, {}, [], ExitStack()
        self._add_node()

    def close(self):
        self._lose_node()
        self.tidy()
        self.subnets.close()

    def things(self):
        found = (
            (each["kind"], each["metadata"]["labels"]) for each in self.namespace.get(self.KINDS, self.OURS)
        )
        return [
            Thing(
                kind.replace("PersistentVolumeClaim", "Disk"),
                labels["kimo.dev/owner"],
                labels["kimo.dev/role"],
            )
            for kind, labels in found
        ]

    def delete_pods(self, chance):
        if names := some_of(self.namespace.kubectl("get", "pods", self.OURS, "-oname").split(), chance):
            self.namespace.kubectl("delete", *names, "--wait=false", "--ignore-not-found")

    def kill_node(self):
        self.tidy()  # Kubernetes evicts nothing while most nodes are down.
        self._lose_node()
        self._add_node()

    def unreachable(self, chance):
        return chance.choice([self.fleet.api_server.refusing, self.fleet.api_server.silent])()

    def tidy(self):
        while self.dead:
            self.cluster.kubectl("delete", "node", self.dead.pop())

    def _add_node(self):
        self.victim = f"node-{random_label(4)}"
        self.cluster.add_node(self.victim)

    def _lose_node(self):
        """Its addresses stay taken, or those of its pods could lead into another test cluster."""
        sockets = psutil.Process(self.cluster.processes[self.victim].pid).net_connections("unix")
        (subnet,) = {each.laddr for each in sockets if each.laddr.startswith("@stand-in-node")}
        self.cluster.kill(self.victim)
        self.dead.append(self.victim)
        with suppress(OSError):
            self.subnets.enter_context(socket.socket(socket.AF_UNIX)).bind(subnet.replace("@", "\0"))


def some_of(pods, chance):
    return chance.sample(pods, min(len(pods), chance.randint(1, 5)))
