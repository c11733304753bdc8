import argparse
import asyncio
import platform
import socket
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

from environments.runtime.local.disks import remove_tree, used_bytes
from tests.cluster.node import endpoints
from tests.cluster.node.api import Api
from tests.cluster.node.container import now
from tests.cluster.node.pod import Pod
from tests.cluster.node.relay import Relay

CAPACITY = {"cpu": "64", "memory": "256Gi", "ephemeral-storage": "1Ti", "pods": "250"}


class Node:
    cpus = int(CAPACITY["cpu"])

    def __init__(
        self, cluster, name, bwrap, start_delay_s, stop_delay_s, oom_kills, policies, user_namespaces
    ):
        self.cluster, self.name, self.bwrap, self.oom_kills = cluster, name, bwrap, oom_kills
        self.start_delay_s, self.stop_delay_s = start_delay_s, stop_delay_s
        self.policies, self.user_namespaces = policies, user_namespaces
        self.folder = cluster / "nodes" / name
        self.folder.mkdir(parents=True, exist_ok=True)
        self.pods, self.node_ports, self.addresses = {}, {}, set()

    async def run(self):
        self.api, self.subnet = Api(self.cluster / "kubeconfig"), self._claim_subnet()
        port = await endpoints.serve(self)
        async with asyncio.TaskGroup() as self.tasks:
            self.tasks.create_task(self._send_heartbeats(port))
            self.tasks.create_task(self._watch_disks())
            mine = f"spec.nodeName={self.name}"
            self.tasks.create_task(self.api.follow("/api/v1/pods", self._on_pod, fieldSelector=mine))
            self.tasks.create_task(self.api.follow("/api/v1/persistentvolumeclaims", self._on_claim))
            self.tasks.create_task(self.api.follow("/api/v1/services", self._on_service))

    @contextmanager
    def address(self):
        """Reserve the lowest free pod address, so that addresses are reused as soon as possible."""
        ip = next(ip for host in range(1, 255) if (ip := f"{self.subnet}.{host}") not in self.addresses)
        self.addresses.add(ip)
        yield ip
        self.addresses.remove(ip)

    def claim_folder(self, namespace, name):
        return self.cluster / "volumes" / namespace / name

    def _claim_subnet(self):
        self._subnet_lock = socket.socket(socket.AF_UNIX)
        for third in range(256):
            with suppress(OSError):
                self._subnet_lock.bind(f"\0stand-in-node-127.1.{third}")
                return f"127.1.{third}"
        raise SystemExit("Too many stand-in nodes are running.")

    async def _send_heartbeats(self, port):
        labels = {"kubernetes.io/hostname": self.name, "kubernetes.io/os": "linux"}
        await self.api.call("POST", "/api/v1/nodes", {"metadata": {"name": self.name, "labels": labels}})
        while True:
            status = {
                "capacity": CAPACITY,
                "allocatable": CAPACITY,
                "nodeInfo": {"kernelVersion": platform.release()},
                "addresses": [{"type": "InternalIP", "address": "127.0.0.1"}],
                "daemonEndpoints": {"kubeletEndpoint": {"Port": port}},
                "conditions": [{"type": "Ready", "status": "True", "lastHeartbeatTime": now()}],
            }
            await self.api.call("PATCH", f"/api/v1/nodes/{self.name}/status", {"status": status})
            await asyncio.sleep(2)

    async def _watch_disks(self):
        while True:
            await asyncio.sleep(3)
            if running := {pod.folder: pod for pod in self.pods.values() if pod.ip and not pod.ended}:
                for folder, size in (await asyncio.to_thread(used_bytes, running)).items():
                    running[folder].check_disk(size)

    async def _on_pod(self, manifest, gone):
        uid = manifest["metadata"]["uid"]
        if gone:
            if pod := self.pods.pop(uid, None):
                pod.deleted.set()
                pod.removed.set()
            return
        if uid not in self.pods:
            self.pods[uid] = Pod(self, manifest)
            self.tasks.create_task(self.pods[uid].run())
        self.pods[uid].update(manifest)

    async def _on_claim(self, claim, gone):
        """Provision a volume for a claim of the default class, and delete it when the claim is gone."""
        owner = {key: claim["metadata"][key] for key in ("namespace", "name", "uid")}
        folder = self.claim_folder(owner["namespace"], owner["name"])
        if gone:
            await asyncio.to_thread(remove_tree, folder)
            await self.api.call("DELETE", f"/api/v1/persistentvolumes/{owner['uid']}")
        if gone or claim["spec"].get("volumeName") or claim["spec"].get("storageClassName"):
            return
        folder.mkdir(parents=True, exist_ok=True)
        spec = {
            "capacity": claim["spec"]["resources"]["requests"],
            "accessModes": claim["spec"]["accessModes"],
            "hostPath": {"path": str(folder)},
            "claimRef": owner,
        }
        await self.api.call(
            "POST", "/api/v1/persistentvolumes", {"metadata": {"name": owner["uid"]}, "spec": spec}
        )
        self.tasks.create_task(self._remind_scheduler(owner["uid"]))

    async def _remind_scheduler(self, volume):
        """Annotate the volume so that the scheduler retries pending pods.

        The scheduler may retry a pod before its cache has the volume, and would then wait five minutes.
        """
        for pause_s in (3, 9):
            await asyncio.sleep(pause_s)
            change = {"metadata": {"annotations": {"reminded": now()}}}
            await self.api.call("PATCH", f"/api/v1/persistentvolumes/{volume}", change)

    async def _on_service(self, service, gone):
        for relay in self.node_ports.pop(service["metadata"]["uid"], []):
            relay.close()
        for port in [] if gone else service["spec"].get("ports", []):
            # Another node may have bound the port, or it may not be a node port.
            with suppress(OSError, KeyError):
                relay = await Relay(partial(self._connect_to_service, service, port)).listen(
                    "127.0.0.1", port["nodePort"]
                )
                self.node_ports.setdefault(service["metadata"]["uid"], []).append(relay)

    async def _connect_to_service(self, service, port):
        selector = ",".join(map("=".join, service["spec"]["selector"].items()))
        path = f"/api/v1/namespaces/{service['metadata']['namespace']}/pods"
        for pod in (await self.api.call("GET", path, labelSelector=selector))["items"]:
            conditions = {each["type"]: each["status"] for each in pod["status"].get("conditions", [])}
            if conditions.get("Ready") == "True" and "deletionTimestamp" not in pod["metadata"]:
                declared = [
                    each for container in pod["spec"]["containers"] for each in container.get("ports", [])
                ]
                named = {each.get("name"): each["containerPort"] for each in declared}
                number = named.get(port["targetPort"], port["targetPort"])
                return await asyncio.open_connection(pod["status"]["podIP"], number)
        raise ConnectionRefusedError


parser = argparse.ArgumentParser(description="A stand-in node of the test cluster.")
parser.add_argument("cluster", type=Path, help="the control plane's folder")
parser.add_argument("name")
parser.add_argument("--bwrap", default="bwrap")
parser.add_argument("--start-delay-s", type=float, default=0.3)
parser.add_argument("--stop-delay-s", type=float, default=0.9)
parser.add_argument(
    "--oom-kills", choices=["container", "process"], default="container", help="cgroup v2 or v1"
)
parser.add_argument("--policies", choices=["enforce", "ignore"], default="enforce", help="NetworkPolicies")
parser.add_argument("--user-namespaces", choices=["support", "refuse"], default="support")
asyncio.run(Node(**vars(parser.parse_args())).run())
