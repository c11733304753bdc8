"""One pod, from its binding to this node until its object is gone."""

import asyncio
import shutil
from collections import Counter
from contextlib import suppress
from functools import partial

from kubernetes.utils import parse_quantity

from tests.cluster.node import network, real_users
from tests.cluster.node.container import Container, now
from tests.cluster.node.fields import unsupported_fields
from tests.cluster.node.relay import Relay
from tests.cluster.node.sandbox import Sandbox
from tests.cluster.node.stats import PodStats

RETRY_S = 2
# A kubelet reports a pod's last exit at once, and its final phase only once the sandbox has stopped.
FINAL_PHASE_DELAY_S = 0.1


class Pod:
    def __init__(self, node, manifest):
        metadata = manifest["metadata"]
        self.node, self.manifest, self.ip, self.failure = node, manifest, None, None
        self.namespace, self.name, self.uid = metadata["namespace"], metadata["name"], metadata["uid"]
        self.path = f"/api/v1/namespaces/{self.namespace}/pods/{self.name}"
        self.folder = node.folder / self.uid
        self.changed, self.deleted, self.removed = asyncio.Event(), asyncio.Event(), asyncio.Event()
        self.init_containers, self.containers = (
            {each["name"]: Container(self, each["name"], group) for each in self.spec.get(group, [])}
            for group in ("initContainers", "containers")
        )
        self.ephemeral_containers, self.ephemeral_runs = {}, None
        self.stats, self.warnings = PodStats(self), Counter()
        self.started_at, self.ended, self.conditions = now(), False, {}

    @property
    def spec(self):
        return self.manifest["spec"]

    def update(self, manifest):
        if manifest["spec"] != self.spec:
            self.changed.set()
        if manifest["metadata"].get("annotations") != self.manifest["metadata"].get("annotations"):
            for container in self.containers.values():  # A kubelet probes those that are not ready again.
                if not container.status["ready"]:
                    container.probe_now.set()
        self.manifest = manifest
        if "deletionTimestamp" in manifest["metadata"]:
            self.deleted.set()
        self._start_ephemeral_containers()

    def _start_ephemeral_containers(self):
        """Run each ephemeral container that is new, if the pod's containers have been started."""
        for each in self.spec.get("ephemeralContainers", []) if self.ephemeral_runs else []:
            if unknown := list(unsupported_fields({"ephemeralContainers": each})):
                self.failure = (
                    "UnsupportedField",
                    f"The stand-in node does not understand {', '.join(unknown)}",
                )
            elif each["name"] not in self.ephemeral_containers:
                container = Container(self, each["name"], "ephemeralContainers")
                self.ephemeral_containers[each["name"]] = container
                self.ephemeral_runs.create_task(container.run())

    def check_disk(self, used_bytes):
        self.stats.disk_bytes = used_bytes
        limit = sum(container.limit("ephemeral-storage") for container in self.containers.values())
        if limit and used_bytes > limit:
            message = f"Pod ephemeral local storage usage exceeds the total limit of containers {limit}. "
            self.failure = "Evicted", message
            for container in self.containers.values():
                container.kill()

    async def wait_for_deletion(self, seconds):
        """Sleep for `seconds` or until the pod is deleted, and return whether it is deleted."""
        with suppress(TimeoutError):
            await asyncio.wait_for(self.deleted.wait(), seconds)
        return self.deleted.is_set()

    async def run(self):
        """Run the pod and report its status. Once it is deleted, remove its files and its API object."""
        reporting = asyncio.create_task(self._report_status())
        self.changed.set()
        if unknown := list(unsupported_fields(self.spec)):
            self.failure = "UnsupportedField", f"The stand-in node does not understand {', '.join(unknown)}"
        elif not await self.wait_for_deletion(self.node.start_delay_s) and await self._set_up():
            await self._run_containers()
            await self.wait_for_deletion(FINAL_PHASE_DELAY_S)
        self.ended = True
        self.changed.set()
        for pod in self.node.pods.values():  # There may be room for a resize now.
            if any(each.resources != each.spec.get("resources", {}) for each in pod.containers.values()):
                pod.changed.set()
        await self.deleted.wait()
        await asyncio.sleep(self.node.stop_delay_s)
        reporting.cancel()
        shutil.rmtree(self.folder, ignore_errors=True)
        options = {"gracePeriodSeconds": 0, "preconditions": {"uid": self.uid}}
        await self.node.api.call("DELETE", self.path, options)

    async def _set_up(self):
        """Retry until the volumes and the sandbox can be made. Returns False if the pod is deleted first.

        As with a kubelet, only an Event tells what is wrong. The pod's status stays ContainerCreating.
        """
        while obstacle := await self._find_obstacle():
            await self._warn(*obstacle)
            if await self.wait_for_deletion(RETRY_S):
                return False
        return True

    async def _find_obstacle(self):
        """Return the reason and the message of the Event for what keeps the pod from starting, or None."""
        for volume in self.spec.get("volumes", []):
            failure = f'MountVolume.SetUp failed for volume "{volume["name"]}" : '
            claim = volume.get("persistentVolumeClaim", {}).get("claimName")
            if claim and (folder := self.node.claim_folder(self.namespace, claim)).is_file():
                return "FailedMount", f"{failure}hostPath type check failed: {folder} is not a directory"
            name = volume.get("secret", {}).get("secretName")
            if name and not await self.node.api.call(
                "GET", f"/api/v1/namespaces/{self.namespace}/secrets/{name}"
            ):
                return "FailedMount", f'{failure}secret "{name}" not found'
        handler = self.spec.get("runtimeClassName")
        if self.spec.get("hostUsers") is False and (handler or self.node.user_namespaces == "refuse"):
            refuser = f'RuntimeClass handler "{handler}"' if handler else "runtime"
            cause = f"can't set `spec.hostUsers: false`, {refuser} does not support user namespaces"
            return "FailedCreatePodSandBox", f"Failed to create pod sandbox: {cause}"
        return None

    async def _warn(self, reason, message):
        """Record a warning Event about the pod, or count one more of the same."""
        self.warnings[reason] += 1
        events, name = f"/api/v1/namespaces/{self.namespace}/events", f"{self.uid}.{reason.lower()}"
        seen = {"message": message, "count": self.warnings[reason], "lastTimestamp": now()}
        if not await self.node.api.call("PATCH", f"{events}/{name}", seen):
            subject = {"kind": "Pod", "namespace": self.namespace, "name": self.name, "uid": self.uid}
            event = {
                "metadata": {"name": name},
                "involvedObject": subject,
                "type": "Warning",
                "reason": reason,
            }
            source = {"source": {"component": "kubelet", "host": self.node.name}, "firstTimestamp": now()}
            await self.node.api.call("POST", events, event | source | seen)

    async def _run_containers(self):
        self.folder.mkdir(exist_ok=True)
        with self.node.address() as self.ip:
            self.sandbox = Sandbox(self.node.bwrap, self.ip)
            shared_pids, launcher = self.spec.get("shareProcessNamespace"), real_users.launcher(self.spec)
            await self.sandbox.start(self.folder, shared_pids=shared_pids, launcher=launcher)
            ports = {
                port["containerPort"] for each in self.spec["containers"] for port in each.get("ports", [])
            }
            relays = [
                await Relay(partial(self.sandbox.connect, port)).listen(self.ip, port) for port in ports
            ]
            relays += filter(None, [await network.open_way_out(self)])
            if await self._initialize():
                async with asyncio.TaskGroup() as self.ephemeral_runs:
                    self._start_ephemeral_containers()
                    await asyncio.gather(*(container.run() for container in self.containers.values()))
                    self.ephemeral_runs = None
            for relay in relays:
                relay.close()
            await self.sandbox.stop()

    async def _initialize(self):
        for container in self.init_containers.values():
            await container.run()
            if container.status["state"].get("terminated", {}).get("exitCode") != 0:
                return False
        return True

    async def _report_status(self):
        while await self.changed.wait():
            self.changed.clear()
            patch = {"metadata": {"uid": self.uid}, "status": self._status()}
            await self.node.api.call("PATCH", f"{self.path}/status", patch)

    def _resize(self):
        """Apply the containers' requested resources, unless the node has too little CPU for them."""
        others = [
            each
            for pod in self.node.pods.values()
            if pod is not self and not pod.ended
            for each in pod.containers.values()
        ]
        asked = [each.spec.get("resources", {}) for each in self.containers.values()]
        requests = (
            resources.get("requests", {}) for resources in (*asked, *(each.resources for each in others))
        )
        if sum(parse_quantity(each.get("cpu", 0)) for each in requests) <= self.node.cpus:
            for container, resources in zip(self.containers.values(), asked, strict=True):
                container.resources = resources

    def _status(self):
        if self.failure:
            return {"phase": "Failed", "reason": self.failure[0], "message": self.failure[1]}
        self._resize()
        statuses = [each.status | {"resources": each.resources} for each in self.containers.values()]
        ready = str(all(status["ready"] for status in statuses))
        if self.ended:
            codes = [status["state"].get("terminated", {}).get("exitCode", 1) for status in statuses]
            phase = "Failed" if any(codes) else "Succeeded"
        else:
            phase = "Running" if all(each.process for each in self.containers.values()) else "Pending"
        conditions = {"PodScheduled": "True", "Initialized": "True", "ContainersReady": ready, "Ready": ready}
        for name, value in conditions.items():
            if self.conditions.get(name, {}).get("status") != value:
                self.conditions[name] = {"type": name, "status": value, "lastTransitionTime": now()}
        return {
            "phase": phase,
            "hostIP": "127.0.0.1",
            "startTime": self.started_at,
            "initContainerStatuses": [each.status for each in self.init_containers.values()],
            "containerStatuses": statuses,
            "ephemeralContainerStatuses": [each.status for each in self.ephemeral_containers.values()],
            "conditions": list(self.conditions.values()),
            **({"podIP": self.ip, "podIPs": [{"ip": self.ip}]} if self.ip else {}),
        }
