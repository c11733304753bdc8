import dataclasses
import json
from collections.abc import AsyncGenerator, Callable, Generator, Sequence
from contextlib import AbstractContextManager, closing, nullcontext
from datetime import UTC, datetime
from functools import partial

from msgspec.structs import replace

from environments.runtime.egress import Egress
from environments.runtime.features import ClusterFeatures
from environments.runtime.kubernetes import (
    containers,
    events,
    execs,
    logs,
    manifests,
    own_claims,
    pod_egress,
    users,
)
from environments.runtime.kubernetes.client import KubernetesClient, classify_errors, ignore_status
from environments.runtime.kubernetes.containers import Manifest
from environments.runtime.kubernetes.manifests import ClusterConfig
from environments.runtime.kubernetes.nodes import KubernetesNodes
from environments.runtime.kubernetes.readiness_prober import ReadinessProber
from environments.runtime.kubernetes.status import read_pod, read_ref
from environments.runtime.kubernetes.volumes import KubernetesVolumes
from environments.runtime.log_lines import LogLines
from environments.runtime.nodes import RuntimeNodes
from environments.runtime.pod import Pod
from environments.runtime.spec import BUILDER, DebugContainer, PodRef, PodSpec
from environments.runtime.volumes import RuntimeVolumes
from environments.runtime.workloads import ExecResult, Isolation, PodEvent


class KubernetesWorkloads:
    """The Workloads interface, for one namespace. `builders` is the instance for the builds' namespace."""

    def __init__(
        self, config: ClusterConfig, features: Callable[[], ClusterFeatures] = ClusterFeatures
    ) -> None:
        self.config, self.features = config, features
        self.client = KubernetesClient(config.kubeconfig)
        self.nodes: RuntimeNodes = KubernetesNodes(self.client)
        self._claims = KubernetesVolumes(self.client, config)
        self.volumes: RuntimeVolumes = self._claims
        self.pods = f"/api/v1/namespaces/{config.namespace}/pods"
        self.secrets = f"/api/v1/namespaces/{config.namespace}/secrets"
        self.services = f"/api/v1/namespaces/{config.namespace}/services"
        self.deployments = f"/apis/apps/v1/namespaces/{config.namespace}/deployments"
        self.policies = f"/apis/networking.k8s.io/v1/namespaces/{config.namespace}/networkpolicies"
        self._filter_address = pod_egress.FilterAddress(config.egress_address)
        self.builders = self
        if config.build_namespace not in ("", config.namespace):
            gateway = config.gateway_namespace or config.namespace
            builds = dataclasses.replace(config, namespace=config.build_namespace, gateway_namespace=gateway)
            self.builders = KubernetesWorkloads(builds)

    def create(self, spec: PodSpec) -> None:
        """Apply the pod's NetworkPolicy and Secrets, and create the pod unless its owner has that role's."""
        spec, namespace = self._adapt(spec), self._namespace_for(spec.ref)
        with classify_errors():
            if removed_id := own_claims.workspace_id(spec.removed_path):
                self._claims.delete_workspace(removed_id)
            # A pod that an earlier release started has another name, which would not refuse this one.
            others = namespace._list(namespace.pods, spec.ref.owner.id)["items"]
            existing = next((item for item in others if read_ref(item).role == spec.ref.role), None)
            if existing and spec.egress_limit and (in_force := read_pod(existing).egress) is not None:
                spec = replace(spec, egress=in_force)  # A late call must not undo `set_egress`.
            policy_uid = namespace._apply_policy_and_secrets(spec)
            if existing:
                return
            if size_mib := own_claims.size_of_new_claim(spec):
                self._claims.create_workspace(spec.store_volume, size_mib)
            with ignore_status(409):
                manifest = manifests.pod(spec, self._config_for(spec), policy_uid)
                self.client.call("POST", namespace.pods, manifest)

    def ungate(self, pod: Pod) -> None:
        with ignore_status(404, 409, 422):  # The pod is gone, or another has its name.
            self.client.strategic_merge_patch(self._pod_path(pod), manifests.ungate_patch(pod))

    def deploy(self, spec: PodSpec) -> dict[str, int]:
        """Apply a Service, and a Deployment unless one as new exists. Return each public port's node port."""
        spec, config = self._adapt(spec), self._config_for(spec)
        with classify_errors():
            policy_uid = self._apply_policy_and_secrets(spec)
            service = self._apply_service(spec, policy_uid)
            deployed = self._get(self.deployments, spec.ref.name)
            if deployed is None:
                # A Deployment is accepted whatever its pods are, and then fails silently to create them.
                self.client.call("POST", self.pods, manifests.pod(spec, config), dryRun="All")
            if deployed is None or read_ref(deployed["spec"]["template"]).generation < spec.ref.generation:
                self._put(self.deployments, manifests.deployment(spec, config, policy_uid), deployed)
            else:
                events.raise_if_replica_failed(deployed)
        node_ports = {port["port"]: port.get("nodePort") for port in service["spec"].get("ports", [])}
        return {port.name: node_ports[port.number] for port in spec.ports if port.public}

    def undeploy(self, ref: PodRef) -> bool:
        """Delete the ref's Service and Deployment, and return whether the Deployment existed."""
        with ignore_status(404):
            self.client.call("DELETE", f"{self.services}/{ref.name}")
        with ignore_status(404):
            self.client.call("DELETE", f"{self.deployments}/{ref.name}")
            return True
        return False

    def set_project(self, pod: Pod, project: str) -> None:
        patch = {"metadata": {"uid": pod.uid, "labels": {manifests.PROJECT: project}}}
        with ignore_status(404, 409, 422):  # The pod is gone, or another has its name.
            self.client.merge_patch(f"{self.pods}/{pod.name}", patch)

    def set_egress(self, pod: Pod, allowed: Egress) -> None:
        """Replace the rules in the pod's NetworkPolicy, and then the annotation that the filter reads."""
        config = dataclasses.replace(self.config, egress_address=self._filter_address.get())
        rules = manifests.egress_rules(allowed, config, has_filter=True)
        annotations = {pod_egress.ANNOTATION: pod_egress.encode(allowed)}
        with ignore_status(404):
            self.client.merge_patch(f"{self.policies}/{pod.ref.name}", {"spec": {"egress": rules}})
        with ignore_status(404, 409, 422):  # The pod is gone, or another has its name.
            patch = {"metadata": {"uid": pod.uid, "annotations": annotations}}
            self.client.merge_patch(self._pod_path(pod), patch)

    def list(
        self, owner_id: str | None = None, *, ip: str = "", node: str = "", builders: bool = False
    ) -> Sequence[Pod]:
        fields = {"status.podIP": ip, "spec.nodeName": node}
        where = ",".join(f"{field}={value}" for field, value in fields.items() if value)
        paths = {self.pods, self.builders.pods if builders else self.pods}
        listings = (self._list(path, owner_id, fieldSelector=where) for path in paths)
        read = partial(events.read_explained_pod, self.client) if owner_id else read_pod
        return [read(item) for listing in listings for item in listing["items"]]

    def delete(self, pod: Pod, *, force: bool = False) -> None:
        options = {"preconditions": {"uid": pod.uid}, **({"gracePeriodSeconds": 0} if force else {})}
        with ignore_status(404, 409):
            self.client.call("DELETE", self._pod_path(pod), options)

    def logs(self, pod: Pod, lines: int, service: str = "") -> str:
        """Return a container's last lines, or if it has been silent since a restart, its previous run's."""
        path, container, output = f"{self._pod_path(pod)}/log", containers.container_name(service), b""
        with ignore_status(400, 404):  # The container has not started, or the pod is gone.
            output = logs.tail(self.client, path, container, lines)
            if not output and pod.restarts:
                output = logs.tail(self.client, path, container, lines, previous="true")
        return output.decode(errors="replace")

    def follow_logs(
        self, pod: Pod, service: str, lines: int | None, after: int
    ) -> AsyncGenerator[LogLines, None]:
        path, container = f"{self._pod_path(pod)}/log", containers.container_name(service)
        return logs.follow(self.client, path, container, lines, after, has_restarted=pod.restarts > 0)

    def execute(self, pod: Pod, command: Sequence[str], line: str) -> ExecResult:
        return execs.execute(self.client, f"{self._pod_path(pod)}/exec", command, line)

    def add_debug_container(self, pod: Pod, container: DebugContainer) -> None:
        patch = manifests.debug_container_patch(pod, container)
        with classify_errors(), ignore_status(404, 409):  # The pod is gone, or another has its name.
            self.client.strategic_merge_patch(f"{self._pod_path(pod)}/ephemeralcontainers", patch)

    def freeze(self, pod: Pod) -> bool:
        """Resize the pod to the least CPU possible. Return False, since that leaves it some."""
        with ignore_status(403):  # A LimitRange may set a minimum. The guest has stopped its processes too.
            self._resize(pod, containers.FROZEN_CPU)
        return False

    def thaw(self, pod: Pod, cpu: float) -> None:
        self._resize(pod, containers.millicores(cpu))

    def pause_services(self, pod: Pod) -> AbstractContextManager[None]:
        """Do nothing: services share the guest's process namespace, so the guest pauses them itself."""
        return nullcontext()

    def cpu_seconds(self, pod: Pod) -> float | None:
        """Return None, since on Kubernetes only the pod's guest can tell its CPU time."""
        return None

    def isolation(self) -> Isolation:
        return Isolation()

    def confines_builders(self) -> bool:
        return self.config.user_namespaces or bool(self.config.build_runtime_class)

    def watch(self, *, probes_readiness: bool = True) -> Generator[PodEvent, None, None]:
        """Yield all pods, then each change or a keep-alive. Meanwhile, probe new pods for readiness."""
        while True:
            listing = self._list(self.pods)
            yield PodEvent([read_pod(item) for item in listing["items"]], is_resync=True)
            # 410 says that the version has expired, so the pods are listed again.
            with ignore_status(410), closing(ReadinessProber(self.client, self.pods)) as prober:
                for item in listing.pop("items"):
                    if probes_readiness:
                        prober.observe(item)
                version = listing["metadata"]["resourceVersion"]
                for event in self.client.watch(self.pods, version, labelSelector=self._label_selector()):
                    if event and probes_readiness:
                        prober.observe(*event)
                    yield PodEvent([_read_watched_pod(*event)] if event else [])

    def list_attachments(self, owner_id: str | None = None) -> Sequence[PodRef]:
        """Return the refs that have a NetworkPolicy. With no `owner_id`, those of builders are included."""
        paths = {self.policies} if owner_id else {self.policies, self.builders.policies}
        return [read_ref(item) for path in paths for item in self._list(path, owner_id)["items"]]

    def release(self, ref: PodRef) -> None:
        """Delete the ref's NetworkPolicy, and with it the objects that it owns, such as Secrets."""
        with ignore_status(404):
            self.client.call("DELETE", f"{self._namespace_for(ref).policies}/{ref.name}")

    def _adapt(self, spec: PodSpec) -> PodSpec:
        """Return the spec with the users that this cluster allows, and the storage that it has."""
        if spec.own_users is None and not spec.is_builder:
            spec = users.adapt(spec, self.features())
        return spec if self.config.workspace_claim else own_claims.adapt(spec)

    def _config_for(self, spec: PodSpec) -> ClusterConfig:
        """Return the config, with the filter's IP address if the pod needs it. Raises NeedsOperator."""
        address = self._filter_address.get() if pod_egress.uses_filter(spec) else ""
        return dataclasses.replace(self.config, egress_address=address)

    def _label_selector(self, owner_id: str | None = None) -> str:
        selector = f"{manifests.INSTALLATION}={self.config.installation}"
        return selector if owner_id is None else f"{selector},{manifests.OWNER}={owner_id}"

    def _namespace_for(self, ref: PodRef) -> "KubernetesWorkloads":
        """Return the instance whose namespace holds that ref's objects."""
        return self.builders if ref.role == BUILDER else self

    def _pod_path(self, pod: Pod) -> str:
        return f"{self._namespace_for(pod.ref).pods}/{pod.name}"

    def _list(self, collection: str, owner_id: str | None = None, **query: str) -> Manifest:
        return self.client.list_objects(collection, labelSelector=self._label_selector(owner_id), **query)

    def _resize(self, pod: Pod, cpu: str) -> None:
        with ignore_status(404, 409, 422):  # The pod is gone, or the cluster cannot resize it.
            patch = manifests.resize_patch(pod, cpu)
            self.client.strategic_merge_patch(f"{self.pods}/{pod.name}/resize", patch)

    def _apply(self, collection: str, manifest: Manifest) -> Manifest:
        return json.loads(self.client.apply(f"{collection}/{manifest['metadata']['name']}", manifest))

    def _get(self, collection: str, name: str) -> Manifest | None:
        with ignore_status(404):
            return json.loads(self.client.call("GET", f"{collection}/{name}"))
        return None

    def _put(self, collection: str, manifest: Manifest, old: Manifest | None) -> None:
        """Create the object, or replace `old` if that is unchanged. A conflict is left to a later call."""
        with ignore_status(409):
            if old:
                manifest["metadata"]["resourceVersion"] = old["metadata"]["resourceVersion"]
                self.client.call("PUT", f"{collection}/{manifest['metadata']['name']}", manifest)
            else:
                self.client.call("POST", collection, manifest)

    def _apply_policy_and_secrets(self, spec: PodSpec) -> str:
        """Apply the pod's NetworkPolicy and Secrets, and return the uid of the policy, which owns them."""
        policy = manifests.network_policy(spec, self._config_for(spec))
        uid = self._apply(self.policies, policy)["metadata"]["uid"]
        for secret in manifests.secrets(spec, self.config, uid):
            self._apply(self.secrets, secret)
        return uid

    def _apply_service(self, spec: PodSpec, policy_uid: str) -> Manifest:
        """Apply and return the pod's Service, with the spec's node ports if they are free, or else any."""
        with ignore_status(422):  # Another Service has one of those node ports.
            return self._apply(self.services, manifests.service(spec, self.config, policy_uid))
        anywhere = replace(spec, ports=tuple(replace(port, node_port=None) for port in spec.ports))
        return self._apply(self.services, manifests.service(anywhere, self.config, policy_uid))


def _read_watched_pod(item: Manifest, is_deleted: bool) -> Pod:
    """Return the Pod of a watch event. One that has been deleted is marked as terminating."""
    pod = read_pod(item)
    return replace(pod, terminating_since=datetime.now(UTC)) if is_deleted else pod
