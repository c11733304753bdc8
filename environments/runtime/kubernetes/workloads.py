import dataclasses
import json
from collections.abc import AsyncGenerator, Generator, Sequence
from contextlib import AbstractContextManager, closing, nullcontext
from datetime import UTC, datetime

from msgspec.structs import replace

from environments.runtime.kubernetes import containers, execs, logs, manifests
from environments.runtime.kubernetes.client import Client, accepting, naming_refusals
from environments.runtime.kubernetes.containers import Manifest
from environments.runtime.kubernetes.manifests import Site
from environments.runtime.kubernetes.nodes import KubernetesNodes
from environments.runtime.kubernetes.scouts import Scouts
from environments.runtime.kubernetes.status import read_pod, read_ref
from environments.runtime.kubernetes.volumes import KubernetesVolumes
from environments.runtime.log_lines import LogLines
from environments.runtime.nodes import Nodes
from environments.runtime.pod import Pod
from environments.runtime.spec import BUILDER, PodRef, PodSpec
from environments.runtime.volumes import Volumes
from environments.runtime.workloads import MAX_LOG_BYTES, Isolation, Notice, Outcome


class KubernetesWorkloads:
    def __init__(self, site: Site) -> None:
        self.site = site
        self.client = Client(site.kubeconfig)
        self.nodes: Nodes = KubernetesNodes(self.client)
        self.volumes: Volumes = KubernetesVolumes(self.client, site)
        self.pods = f"/api/v1/namespaces/{site.namespace}/pods"
        self.secrets = f"/api/v1/namespaces/{site.namespace}/secrets"
        self.services = f"/api/v1/namespaces/{site.namespace}/services"
        self.deployments = f"/apis/apps/v1/namespaces/{site.namespace}/deployments"
        self.policies = f"/apis/networking.k8s.io/v1/namespaces/{site.namespace}/networkpolicies"
        self.ours = f"{manifests.INSTALLATION}={site.installation}"
        self.builders = self
        if site.build_namespace not in ("", site.namespace):
            kimo_is_in = site.gateway_namespace or site.namespace
            apart = dataclasses.replace(site, namespace=site.build_namespace, gateway_namespace=kimo_is_in)
            self.builders = KubernetesWorkloads(apart)

    def create(self, spec: PodSpec) -> None:
        with naming_refusals():
            (home := self._home_of(spec.ref))._prepare(spec)
            with accepting(409):
                self.client.call("POST", home.pods, manifests.pod(spec, self.site))

    def let_through(self, pod: Pod) -> None:
        with accepting(404, 409, 422):  # It is gone, and its name may be another's.
            self.client.merge_by_name(self._path_of(pod), manifests.without_gate(pod))

    def deploy(self, spec: PodSpec) -> dict[str, int]:
        with naming_refusals():
            policy_uid = self._prepare(spec)
            service = self._expose(spec, policy_uid)
            deployed = self._get(self.deployments, spec.ref.name)
            if deployed is None:
                # A Deployment is accepted whatever its pods are, and then fails to make them in silence.
                self.client.call("POST", self.pods, manifests.pod(spec, self.site), dryRun="All")
            if deployed is None or read_ref(deployed["spec"]["template"]).generation < spec.ref.generation:
                self._write(self.deployments, manifests.deployment(spec, self.site, policy_uid), deployed)
        outside = {port["port"]: port.get("nodePort") for port in service["spec"].get("ports", [])}
        return {port.name: outside[port.number] for port in spec.ports if port.public}

    def withdraw(self, ref: PodRef) -> bool:
        with accepting(404):
            self.client.call("DELETE", f"{self.services}/{ref.name}")
        with accepting(404):
            self.client.call("DELETE", f"{self.deployments}/{ref.name}")
            return True
        return False

    def assign(self, pod: Pod, project: str) -> None:
        patch = {"metadata": {"uid": pod.uid, "labels": {manifests.PROJECT: project}}}
        with accepting(404, 409, 422):  # It is gone, and its name may be another's.
            self.client.merge(f"{self.pods}/{pod.name}", patch)

    def list(
        self, owner_id: str | None = None, *, ip: str = "", node: str = "", builders: bool = False
    ) -> Sequence[Pod]:
        fields = {"status.podIP": ip, "spec.nodeName": node}
        where = ",".join(f"{field}={value}" for field, value in fields.items() if value)
        paths = {self.pods, self.builders.pods if builders else self.pods}
        return [
            read_pod(item)
            for path in paths
            for item in self._list(path, self._of(owner_id), fieldSelector=where)["items"]
        ]

    def delete(self, pod: Pod, *, force: bool = False) -> None:
        options = {"preconditions": {"uid": pod.uid}, **({"gracePeriodSeconds": 0} if force else {})}
        with accepting(404, 409):
            self.client.call("DELETE", self._path_of(pod), options)

    def logs(self, pod: Pod, lines: int, service: str = "") -> str:
        path, output = f"{self._path_of(pod)}/log", b""
        query = {"container": containers.name_of(service), "tailLines": lines, "limitBytes": MAX_LOG_BYTES}
        with accepting(400, 404):  # It has not started, or is gone.
            output = self.client.call("GET", path, **query)
            if not output and pod.restarts:
                output = self.client.call("GET", path, **query, previous="true")
        return output.decode(errors="replace")

    def follow_logs(
        self, pod: Pod, service: str, lines: int | None, after: int
    ) -> AsyncGenerator[LogLines, None]:
        path, container = f"{self._path_of(pod)}/log", containers.name_of(service)
        return logs.follow(self.client, path, container, lines, after, has_restarted=pod.restarts > 0)

    def execute(self, pod: Pod, command: Sequence[str], line: str) -> Outcome:
        return execs.execute(self.client, f"{self._path_of(pod)}/exec", command, line)

    def freeze(self, pod: Pod) -> bool:
        with accepting(
            403
        ):  # A LimitRange may set a floor. The guest has stopped its processes all the same.
            self._resize(pod, containers.FROZEN_CPU)
        return False

    def thaw(self, pod: Pod, cpu: float) -> None:
        self._resize(pod, containers.millicores(cpu))

    def holding_services(self, pod: Pod) -> AbstractContextManager[None]:
        return nullcontext()  # They share the guest's process namespace.

    def cpu_seconds(self, pod: Pod) -> float | None:
        return None

    def isolation(self) -> Isolation:
        return Isolation()

    def confines_builders(self) -> bool:
        return self.site.user_namespaces

    def watch(self) -> Generator[Notice, None, None]:
        while True:
            listing = self._list(self.pods, self.ours)
            yield Notice([read_pod(item) for item in listing["items"]], after_gap=True)
            # 410 says that the server has forgotten where this watch was.
            with accepting(410), closing(Scouts(self.client, self.pods)) as scouts:
                for item in listing.pop("items"):
                    scouts.follow(item)
                version = listing["metadata"]["resourceVersion"]
                for event in self.client.follow(self.pods, version, labelSelector=self.ours):
                    if event:
                        scouts.follow(*event)
                    yield Notice([_pod_of(*event)] if event else [])

    def attachments(self, owner_id: str | None = None) -> Sequence[PodRef]:
        paths = {self.policies} if owner_id else {self.policies, self.builders.policies}
        return [read_ref(item) for path in paths for item in self._list(path, self._of(owner_id))["items"]]

    def release(self, ref: PodRef) -> None:
        with accepting(404):
            self.client.call("DELETE", f"{self._home_of(ref).policies}/{ref.name}")

    def _of(self, owner_id: str | None) -> str:
        return self.ours if owner_id is None else f"{self.ours},{manifests.OWNER}={owner_id}"

    def _home_of(self, ref: PodRef) -> "KubernetesWorkloads":
        return self.builders if ref.role == BUILDER else self

    def _path_of(self, pod: Pod) -> str:
        return f"{self._home_of(pod.ref).pods}/{pod.name}"

    def _list(self, collection: str, selector: str, **query: str) -> Manifest:
        return self.client.items(collection, labelSelector=selector, **query)

    def _resize(self, pod: Pod, cpu: str) -> None:
        with accepting(404, 409, 422):  # It is gone, or the cluster cannot resize it.
            self.client.merge_by_name(f"{self.pods}/{pod.name}/resize", manifests.resize(pod, cpu))

    def _apply(self, collection: str, manifest: Manifest) -> Manifest:
        path = f"{collection}/{manifest['metadata']['name']}"
        return json.loads(self.client.apply(path, manifest))

    def _get(self, collection: str, name: str) -> Manifest | None:
        with accepting(404):
            return json.loads(self.client.call("GET", f"{collection}/{name}"))
        return None

    def _write(self, collection: str, manifest: Manifest, old: Manifest | None) -> None:
        """Only over what was read. Whoever loses looks again later."""
        with accepting(409):
            if old:
                manifest["metadata"]["resourceVersion"] = old["metadata"]["resourceVersion"]
                self.client.call("PUT", f"{collection}/{manifest['metadata']['name']}", manifest)
            else:
                self.client.call("POST", collection, manifest)

    def _prepare(self, spec: PodSpec) -> str:
        """Make what a pod needs first. Returns the uid of the policy, which owns the rest."""
        policy_uid = self._apply(self.policies, manifests.network_policy(spec, self.site))["metadata"]["uid"]
        for secret in manifests.secrets(spec, self.site, policy_uid):
            self._apply(self.secrets, secret)
        return policy_uid

    def _expose(self, spec: PodSpec, policy_uid: str) -> Manifest:
        with accepting(422):  # A node port that it used to have has gone to another Service.
            return self._apply(self.services, manifests.service(spec, self.site, policy_uid))
        anywhere = replace(spec, ports=tuple(replace(port, outside=None) for port in spec.ports))
        return self._apply(self.services, manifests.service(anywhere, self.site, policy_uid))


def _pod_of(item: Manifest, is_gone: bool) -> Pod:
    pod = read_pod(item)
    return replace(pod, terminating_since=datetime.now(UTC)) if is_gone else pod
