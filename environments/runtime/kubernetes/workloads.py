import json
from collections.abc import Generator, Iterator, Sequence
from contextlib import contextmanager
from datetime import UTC, datetime

from msgspec.structs import replace

from environments.runtime.kubernetes import containers, manifests
from environments.runtime.kubernetes.client import Client, Refused, accepting
from environments.runtime.kubernetes.containers import Manifest
from environments.runtime.kubernetes.manifests import Site
from environments.runtime.kubernetes.status import read_pod, read_ref
from environments.runtime.pod import Pod
from environments.runtime.spec import PodRef, PodSpec
from environments.runtime.workloads import MAX_LOG_BYTES, Declined, Notice, Rejected

# The server ends each watch before the client's read would time out, so silence means a dead connection.
WATCH_S = 5
# Other answers of 403 (a full quota, a missing permission) are the operator's to mend, and pass.
LASTING_403 = ("violates PodSecurity", "RuntimeClass", "usage per Container", "usage per Pod", "denied")
NO_NODE_PORT = "range is full"


class KubernetesWorkloads:
    def __init__(self, site: Site) -> None:
        self.site = site
        self.client = Client(site.kubeconfig)
        self.pods = f"/api/v1/namespaces/{site.namespace}/pods"
        self.secrets = f"/api/v1/namespaces/{site.namespace}/secrets"
        self.services = f"/api/v1/namespaces/{site.namespace}/services"
        self.deployments = f"/apis/apps/v1/namespaces/{site.namespace}/deployments"
        self.policies = f"/apis/networking.k8s.io/v1/namespaces/{site.namespace}/networkpolicies"
        self.ours = f"{manifests.INSTALLATION}={site.installation}"

    def create(self, spec: PodSpec) -> None:
        with _naming_refusals():
            self._prepare(spec)
            with accepting(409):
                self.client.call("POST", self.pods, manifests.pod(spec, self.site))

    def deploy(self, spec: PodSpec) -> dict[str, int]:
        with _naming_refusals():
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

    def list(self, owner_id: str | None = None, *, ip: str | None = None) -> Sequence[Pod]:
        selector = self.ours if owner_id is None else f"{self.ours},{manifests.OWNER}={owner_id}"
        fields = {"fieldSelector": f"status.podIP={ip}"} if ip else {}
        return [read_pod(item) for item in self._list(self.pods, selector, **fields)["items"]]

    def delete(self, pod: Pod, *, force: bool = False) -> None:
        options = {"preconditions": {"uid": pod.uid}, **({"gracePeriodSeconds": 0} if force else {})}
        with accepting(404, 409):
            self.client.call("DELETE", f"{self.pods}/{pod.name}", options)

    def logs(self, pod: Pod, lines: int, service: str = "") -> str:
        path, output = f"{self.pods}/{pod.name}/log", b""
        query = {"container": containers.name_of(service), "tailLines": lines, "limitBytes": MAX_LOG_BYTES}
        with accepting(400, 404):  # It has not started, or is gone.
            output = self.client.call("GET", path, **query)
            if not output and pod.restarts:
                output = self.client.call("GET", path, **query, previous="true")
        return output.decode(errors="replace")

    def watch(self) -> Generator[Notice, None, None]:
        while True:
            listing = self._list(self.pods, self.ours)
            yield Notice([read_pod(item) for item in listing["items"]], after_gap=True)
            with accepting(410):  # The server has forgotten where this watch was.
                yield from self._follow(listing["metadata"]["resourceVersion"])

    def attachments(self) -> Sequence[PodRef]:
        return [read_ref(item) for item in self._list(self.policies, self.ours)["items"]]

    def release(self, ref: PodRef) -> None:
        with accepting(404):
            self.client.call("DELETE", f"{self.policies}/{ref.name}")

    def _follow(self, version: str) -> Generator[Notice, None, None]:
        query = {"watch": "true", "allowWatchBookmarks": "true", "timeoutSeconds": WATCH_S}
        while True:
            for event in self.client.stream(
                self.pods, labelSelector=self.ours, resourceVersion=version, **query
            ):
                item = event["object"]
                if event["type"] == "ERROR":
                    raise Refused(item.get("code", 500), json.dumps(item).encode())
                version = item["metadata"]["resourceVersion"]
                if event["type"] == "DELETED":
                    yield Notice([replace(read_pod(item), terminating_since=datetime.now(UTC))])
                elif event["type"] != "BOOKMARK":
                    yield Notice([read_pod(item)])
            yield Notice()

    def _list(self, collection: str, selector: str, **query: str) -> Manifest:
        return json.loads(self.client.call("GET", collection, labelSelector=selector, **query))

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


@contextmanager
def _naming_refusals() -> Iterator[None]:
    try:
        yield
    except Refused as refusal:
        is_lasting = refusal.http_status == 403 and any(words in refusal.detail for words in LASTING_403)
        if is_lasting or refusal.http_status in (400, 413, 422):
            raise Rejected(refusal.detail) from None
        if refusal.http_status == 403 or NO_NODE_PORT in refusal.detail:
            raise Declined(refusal.detail) from None
        raise
