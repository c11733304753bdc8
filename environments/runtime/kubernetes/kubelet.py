"""Asks a node itself what runs on it. The API server goes on calling a dead node's pods running."""

import json

import urllib3

from environments.runtime.kubernetes import manifests
from environments.runtime.kubernetes.client import UNCHECKED, Client, Refused, accepting
from environments.runtime.kubernetes.containers import Manifest
from environments.runtime.kubernetes.status import read_ref
from environments.runtime.pod import Running
from environments.runtime.spec import MAIN
from environments.runtime.workloads import RuntimeUnavailable

LOOK_S = 0.5
TIMEOUT_S = 3


class Kubelet:
    """It gets the client's credentials. `authority` has signed its certificate: if empty, the cluster's."""

    def __init__(self, client: Client, url: str, authority: str, namespace: str) -> None:
        self.url, self._client, self._authority, self._namespace = url, client, authority, namespace
        self._pools = urllib3.PoolManager(1, timeout=TIMEOUT_S, retries=False)
        if authority.lower() == UNCHECKED:
            urllib3.disable_warnings(urllib3.exceptions.InsecureRequestWarning)

    def running(self) -> set[Running]:
        """/pods has labels, and a status that came back from the API server. /runningpods/ is first-hand."""
        if not self.url:  # Its node has left.
            return set()
        found = {pod["metadata"]["uid"]: seen for pod in self._get("/pods") if (seen := self._read(pod))}
        if found:
            with accepting(404, 405):  # The kubelet's debugging handlers are off.
                alive = {pod["metadata"]["uid"] for pod in self._get("/runningpods/") if _has_main(pod)}
                return {found[uid] for uid in found.keys() & alive}
        return set(found.values())

    def _read(self, pod: Manifest) -> Running | None:
        metadata, statuses = pod["metadata"], pod.get("status", {}).get("containerStatuses", [])
        main: Manifest = next((each for each in statuses if each["name"] == MAIN), {})
        owner = metadata.get("labels", {}).get(manifests.OWNER)
        is_ours = owner and metadata.get("namespace") == self._namespace
        # A pod that is being deleted is in its grace, which is not charged.
        is_running = "running" in main.get("state", {}) and "deletionTimestamp" not in metadata
        if is_ours and is_running and (ref := read_ref(pod)).role == MAIN:
            return Running(f"{metadata['uid']}/{main.get('restartCount', 0)}", ref.owner.id, ref.generation)
        return None

    def _get(self, path: str) -> list[Manifest]:
        headers, tls = self._client.credentials(), self._client.tls(self._authority)
        try:
            pool = self._pools.connection_from_url(self.url, {"ssl_context": tls})
            answer = pool.request("GET", path, headers=headers)
        except (urllib3.exceptions.HTTPError, OSError, ValueError) as error:
            raise RuntimeUnavailable(f"The kubelet cannot be reached: {error}") from None
        if answer.status != 200:
            raise Refused(answer.status, answer.data)
        return json.loads(answer.data).get("items") or []


def _has_main(pod: Manifest) -> bool:
    return any(each["name"] == MAIN for each in pod["spec"].get("containers") or [])
