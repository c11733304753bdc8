"""Asks a node's kubelet what runs on it, since the API server reports a dead node's pods as running."""

import json
from contextlib import suppress
from datetime import datetime
from email.utils import parsedate_to_datetime

from msgspec import Struct
from urllib3 import BaseHTTPResponse

from environments.runtime.kubernetes import manifests
from environments.runtime.kubernetes.client import KubernetesClient
from environments.runtime.kubernetes.containers import Manifest
from environments.runtime.kubernetes.kubelet_connection import KubeletConnection, KubeletError, MeterToken
from environments.runtime.kubernetes.status import read_ref
from environments.runtime.pod import PodUsage, RunningCommand
from environments.runtime.spec import MAIN, PodRef
from environments.runtime.workloads import RuntimeUnavailable

# A kubelet answers /runningpods/ from a cache of at most this age, its `runtimeCacheRefreshPeriod`.
MAX_CACHE_AGE_S = 3
TIMEOUT_S = 3
STATS_TIMEOUT_S = 10


class ContainerStart(Struct, frozen=True):
    """What tells a command's container from a later one of the same pod."""

    pod_uid: str
    started_at: float
    """The node's date in whole seconds. A kubelet takes over a second to create the next container."""
    has_exact_stats: bool
    """Whether the stats give the container's own creation time. With CRI-O they give a cgroup's file time."""


class CommandListing(Struct, frozen=True):
    """What a kubelet says of the main commands of Kimo's pods. Dates are its node's, in whole seconds."""

    started: set[RunningCommand] = set()
    """Those whose pod's status says that they run. It comes back from the API server, and can be very old."""
    terminating: set[RunningCommand] = set()
    """Those of `started` whose pod is being deleted."""
    alive: set[RunningCommand] = set()
    """Those of `started` whose pod has had a main container running within the last MAX_CACHE_AGE_S.

    If the kubelet's debugging handlers are off, it does not say which those are, and this is all of them.
    """
    doubtful: dict[RunningCommand, ContainerStart] = {}
    """Those of `alive` that may have ended long ago, since their pod restarts or the kubelet does not say."""
    finished_at: dict[str, float] = {}
    """The recorded end of each command that has one, by its `process`."""
    date: float | None = None


class Kubelet:
    """A client for one kubelet. KubeletConnection describes `ca_file` and `meter_token`."""

    def __init__(
        self, client: KubernetesClient, url: str, *, ca_file: str, meter_token: MeterToken, namespace: str
    ) -> None:
        self.url, self._namespace = url, namespace
        self._connection = KubeletConnection(client, ca_file, meter_token)
        self._claimed_refs: dict[str, PodRef] = {}
        """The pods of the last poll that are not spares, by uid. The kubelet's stats have no labels."""

    def list_commands(self) -> CommandListing:
        """Return the state of the main commands of Kimo's pods on the node. Raises RuntimeUnavailable."""
        if not self.url:  # The node has left the cluster.
            return CommandListing()
        response = self._get("/pods")
        pods = {pod["metadata"]["uid"]: pod for pod in _read_list(response) if self._is_chargeable(pod)}
        started = {uid: command for uid, pod in pods.items() if (command := _read_command(pod))}
        terminating = {uid for uid in started if "deletionTimestamp" in pods[uid]["metadata"]}
        refs = {uid: read_ref(pods[uid]) for uid in started.keys() - terminating}
        self._claimed_refs = {uid: ref for uid, ref in refs.items() if ref.owner.project}
        running = self._list_running_uids() if started else set()
        alive = started.keys() if running is None else started.keys() & running
        return CommandListing(
            started=set(started.values()),
            terminating={started[uid] for uid in terminating},
            alive={started[uid] for uid in alive},
            doubtful={
                started[uid]: _read_start(pods[uid])
                for uid in alive
                if running is None or pods[uid]["spec"].get("restartPolicy") != "Never"
            },
            finished_at={process: at for pod in pods.values() for process, at in _read_ends(pod).items()},
            date=_read_date(response),
        )

    def list_creation_times(self) -> dict[str, float]:
        """Return when each main container that runs now was created, by pod uid. Raises RuntimeUnavailable.

        This costs the node far more than `list_commands`, because it measures every container.
        """
        response = self._get("/stats/summary?only_cpu_and_memory=true", STATS_TIMEOUT_S)
        return {
            pod["podRef"]["uid"]: datetime.fromisoformat(container["startTime"]).timestamp()
            for pod in _read_list(response, "pods")
            for container in pod.get("containers") or []
            if container["name"] == MAIN and container.get("startTime")
        }

    def sample_usage(self) -> list[PodUsage]:
        """Return what each workload's pod that `list_commands` last saw uses. Raises RuntimeUnavailable."""
        if not (self.url and (refs := self._claimed_refs)):
            return []
        stats = _read_list(self._get("/stats/summary", STATS_TIMEOUT_S), "pods")
        return [_read_usage(ref, each) for each in stats if (ref := refs.get(each["podRef"]["uid"]))]

    def _is_chargeable(self, pod: Manifest) -> bool:
        """Return whether the pod is Kimo's, and is no helper."""
        metadata = pod["metadata"]
        has_owner = manifests.OWNER in metadata.get("labels", {})
        return has_owner and metadata.get("namespace") == self._namespace and read_ref(pod).role == MAIN

    def _list_running_uids(self) -> set[str] | None:
        """Return the uids of the pods with a running main container, or None if the kubelet does not say."""
        try:
            running = _read_list(self._get("/runningpods/"))
        except KubeletError as error:
            if error.http_status not in (404, 405):
                raise
            return None  # The kubelet's debugging handlers are off.
        return {pod["metadata"]["uid"] for pod in running if _has_main(pod)}

    def _get(self, path: str, timeout_s: float = TIMEOUT_S) -> BaseHTTPResponse:
        return self._connection.get(self.url, path, timeout_s)


def _read_list(response: BaseHTTPResponse, key: str = "items") -> list[Manifest]:
    """Return the list under that key of the response's JSON object. Raises RuntimeUnavailable."""
    try:
        return json.loads(response.data).get(key) or []
    except (ValueError, AttributeError):
        raise RuntimeUnavailable("The kubelet's answer is not a JSON object. Check its address.") from None


def _read_date(response: BaseHTTPResponse) -> float | None:
    """Return the time in the response's Date header, or None if it has no valid one."""
    with suppress(ValueError):
        return parsedate_to_datetime(response.headers.get("Date", "")).timestamp()
    return None


def _main_status(pod: Manifest) -> Manifest:
    statuses = pod.get("status", {}).get("containerStatuses", [])
    return next((each for each in statuses if each["name"] == MAIN), {})


def _process_id(pod: Manifest, restarts: int) -> str:
    return f"{pod['metadata']['uid']}/{restarts}"


def _read_command(pod: Manifest) -> RunningCommand | None:
    """Return the pod's main command if its status says that it runs, and otherwise None."""
    main, ref = _main_status(pod), read_ref(pod)
    process = _process_id(pod, main.get("restartCount", 0))
    return (
        RunningCommand(process, ref.owner.id, ref.generation) if "running" in main.get("state", {}) else None
    )


def _read_start(pod: Manifest) -> ContainerStart:
    """Return the start of the pod's main container, whose status must say that it runs."""
    main = _main_status(pod)
    started_at = main["state"]["running"].get("startedAt")
    return ContainerStart(
        pod["metadata"]["uid"],
        datetime.fromisoformat(started_at).timestamp() if started_at else 0,
        has_exact_stats=bool(started_at) and not main.get("containerID", "").startswith("cri-o:"),
    )


def _read_ends(pod: Manifest) -> dict[str, float]:
    """Return when the pod's latest main commands ended, by process id, as far as its status says."""
    main = _main_status(pod)
    state, last_state, restarts = (
        main.get("state", {}),
        main.get("lastState", {}),
        main.get("restartCount", 0),
    )
    # During a back-off, the count has not been raised yet.
    states = {restarts: last_state} if "waiting" in state else {restarts: state, restarts - 1: last_state}
    return {
        _process_id(pod, number): datetime.fromisoformat(finished_at).timestamp()
        for number, each in states.items()
        if (finished_at := each.get("terminated", {}).get("finishedAt"))
    }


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
