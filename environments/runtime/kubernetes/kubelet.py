"""Asks a node's kubelet what runs on it, since the API server reports a dead node's pods as running."""

import json

import urllib3

from environments.runtime.kubernetes import manifests
from environments.runtime.kubernetes.client import NO_VERIFY, KubernetesClient, KubernetesError, ignore_status
from environments.runtime.kubernetes.containers import Manifest
from environments.runtime.kubernetes.status import read_ref
from environments.runtime.pod import PodUsage, RunningCommand
from environments.runtime.spec import MAIN, PodRef
from environments.runtime.workloads import RuntimeUnavailable

POLL_S = 0.5
TIMEOUT_S = 3
STATS_TIMEOUT_S = 10


class Kubelet:
    """A client for one kubelet. `authority` is the CA file for its certificate: if empty, the cluster's."""

    def __init__(self, client: KubernetesClient, url: str, authority: str, namespace: str) -> None:
        self.url, self._client, self._ca_file, self._namespace = url, client, authority, namespace
        self._pools = urllib3.PoolManager(1, maxsize=2, retries=False)  # One connection for each caller.
        self._claimed_refs: dict[str, PodRef] = {}
        """The pods of the last poll that are not spares, by uid. The kubelet's stats have no labels."""
        if authority.lower() == NO_VERIFY:
            urllib3.disable_warnings(urllib3.exceptions.InsecureRequestWarning)

    def list_running(self) -> set[RunningCommand]:
        """Return the main commands of Kimo's pods that run on the node. Raises RuntimeUnavailable."""
        if not self.url:  # The node has left the cluster.
            return set()
        pods = self._get_pods("/pods")
        found = {pod["metadata"]["uid"]: command for pod in pods if (command := self._read_command(pod))}
        refs = {uid: read_ref(pod) for pod in pods if (uid := pod["metadata"]["uid"]) in found}
        self._claimed_refs = {uid: ref for uid, ref in refs.items() if ref.owner.project}
        # The statuses in /pods came back from the API server. /runningpods/ is first-hand, but has no labels.
        if found:
            with ignore_status(404, 405):  # The kubelet's debugging handlers are off.
                alive = {pod["metadata"]["uid"] for pod in self._get_pods("/runningpods/") if _has_main(pod)}
                return {found[uid] for uid in found.keys() & alive}
        return set(found.values())

    def sample_usage(self) -> list[PodUsage]:
        """Return what each workload's pod that `list_running` last saw uses. Raises RuntimeUnavailable."""
        if not (self.url and (refs := self._claimed_refs)):
            return []
        stats = self._get("/stats/summary", STATS_TIMEOUT_S).get("pods") or []
        return [_read_usage(ref, each) for each in stats if (ref := refs.get(each["podRef"]["uid"]))]

    def _read_command(self, pod: Manifest) -> RunningCommand | None:
        """Return the pod's main command if it runs and is chargeable: Kimo's, no helper, not terminating."""
        metadata, statuses = pod["metadata"], pod.get("status", {}).get("containerStatuses", [])
        main: Manifest = next((each for each in statuses if each["name"] == MAIN), {})
        owner = metadata.get("labels", {}).get(manifests.OWNER)
        is_ours = owner and metadata.get("namespace") == self._namespace
        # A pod that is being deleted is in its grace period, which is not charged.
        is_running = "running" in main.get("state", {}) and "deletionTimestamp" not in metadata
        if is_ours and is_running and (ref := read_ref(pod)).role == MAIN:
            process = f"{metadata['uid']}/{main.get('restartCount', 0)}"
            return RunningCommand(process, ref.owner.id, ref.generation)
        return None

    def _get_pods(self, path: str) -> list[Manifest]:
        """Return the pods that the kubelet lists at that path. Raises RuntimeUnavailable."""
        return self._get(path, TIMEOUT_S).get("items") or []

    def _get(self, path: str, timeout_s: float) -> Manifest:
        """Return the kubelet's decoded response for that path. Raises RuntimeUnavailable."""
        headers, tls = self._client.auth_headers(), self._client.tls_context(self._ca_file)
        try:
            pool = self._pools.connection_from_url(self.url, {"ssl_context": tls})
            response = pool.request("GET", path, headers=headers, timeout=timeout_s)
        except (urllib3.exceptions.HTTPError, OSError, ValueError) as error:
            raise RuntimeUnavailable(f"The kubelet cannot be reached: {error}") from None
        if response.status != 200:
            raise KubernetesError(response.status, response.data)
        return json.loads(response.data)


def _has_main(pod: Manifest) -> bool:
    return any(each["name"] == MAIN for each in pod["spec"].get("containers") or [])


def _read_usage(ref: PodRef, stats: Manifest) -> PodUsage:
    """Return the figures in one pod's entry of a kubelet's summary, which omits what is not measured yet."""
    nanocores = stats.get("cpu", {}).get("usageNanoCores")
    return PodUsage(
        ref.owner.id,
        ref.generation,
        cpu=None if nanocores is None else nanocores / 1e9,
        memory_bytes=stats.get("memory", {}).get("workingSetBytes"),
        disk_bytes=stats.get("ephemeral-storage", {}).get("usedBytes"),
    )
