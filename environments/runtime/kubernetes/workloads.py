import json
from collections.abc import Generator, Sequence
from datetime import UTC, datetime

from msgspec.structs import replace

from environments.runtime.kubernetes import manifests
from environments.runtime.kubernetes.client import Client, Refused, accepting
from environments.runtime.kubernetes.manifests import Manifest, Site
from environments.runtime.kubernetes.status import read_pod, read_ref
from environments.runtime.pod import Pod
from environments.runtime.spec import MAIN, PodRef, PodSpec
from environments.runtime.workloads import MAX_LOG_BYTES, Declined, Notice, Rejected

# The server ends each watch before the client's read would time out, so silence means a dead connection.
WATCH_S = 5
# Other answers of 403 (a full quota, a missing permission) are the operator's to mend, and pass.
LASTING_403 = ("violates PodSecurity", "RuntimeClass", "usage per Container", "usage per Pod", "denied")


class KubernetesWorkloads:
    def __init__(self, site: Site) -> None:
        self.site = site
        self.client = Client(site.kubeconfig)
        self.pods = f"/api/v1/namespaces/{site.namespace}/pods"
        self.secrets = f"/api/v1/namespaces/{site.namespace}/secrets"
        self.policies = f"/apis/networking.k8s.io/v1/namespaces/{site.namespace}/networkpolicies"
        self.ours = f"{manifests.INSTALLATION}={site.installation}"

    def create(self, spec: PodSpec) -> None:
        try:
            policy = self._apply(self.policies, manifests.network_policy(spec, self.site))
            for secret in manifests.secrets(spec, self.site, policy["metadata"]["uid"]):
                self._apply(self.secrets, secret)
            with accepting(409):
                self.client.call("POST", self.pods, manifests.pod(spec, self.site))
        except Refused as refusal:
            is_lasting = refusal.http_status == 403 and any(words in refusal.detail for words in LASTING_403)
            if is_lasting or refusal.http_status in (400, 413, 422):
                raise Rejected(refusal.detail) from None
            if refusal.http_status == 403:
                raise Declined(refusal.detail) from None
            raise

    def list(self, owner_id: str | None = None, *, ip: str | None = None) -> Sequence[Pod]:
        selector = self.ours if owner_id is None else f"{self.ours},{manifests.OWNER}={owner_id}"
        fields = {"fieldSelector": f"status.podIP={ip}"} if ip else {}
        return [read_pod(item) for item in self._list(self.pods, selector, **fields)["items"]]

    def delete(self, pod: Pod, *, force: bool = False) -> None:
        options = {"preconditions": {"uid": pod.uid}, **({"gracePeriodSeconds": 0} if force else {})}
        with accepting(404, 409):
            self.client.call("DELETE", f"{self.pods}/{pod.ref.name}", options)

    def logs(self, pod: Pod, lines: int) -> str:
        path, output = f"{self.pods}/{pod.ref.name}/log", b""
        query = {"container": MAIN, "tailLines": lines, "limitBytes": MAX_LOG_BYTES}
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
        return json.loads(self.client.call("PATCH", path, manifest, fieldManager="kimo", force="true"))
