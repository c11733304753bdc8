"""Finds out why a pod does not start, where its own status does not say."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from datetime import UTC, datetime, timedelta

from msgspec.structs import replace

from environments.runtime.kubernetes.client import KubernetesClient
from environments.runtime.kubernetes.containers import Manifest
from environments.runtime.kubernetes.status import read_pod, shorten
from environments.runtime.pod import NORMAL_REASONS, Phase, Pod
from environments.runtime.workloads import NeedsOperator, RuntimeUnavailable
from kimo.core.db.ids import ID

# A younger pod costs no call. A start that needs no image pull takes a few seconds.
STALLED_AFTER = timedelta(seconds=10)
UNSCHEDULABLE = "Unschedulable"
# An Event with one of these reasons shows that the warnings before it have passed.
PROGRESS_REASONS = {
    "SuccessfulAttachVolume",
    "ProvisioningSucceeded",
    "Pulling",
    "Pulled",
    "Created",
    "Started",
}


def read_explained_pod(client: KubernetesClient, manifest: Manifest) -> Pod:
    """Return the Pod. If it is stalled, its `reason` and `message` are those of its newest warning Event."""
    pod = read_pod(manifest)
    if _is_stalled(pod, manifest):
        with suppress(RuntimeUnavailable):  # The pod's status is of use without its Events.
            return _quote(pod, manifest, next(filter(None, _find_warnings(client, pod, manifest)), None))
    return pod


def raise_if_replica_failed(deployment: Manifest) -> None:
    """Raise NeedsOperator if the Deployment's pod is refused. Its status repeats the ReplicaSet's Event."""
    status = deployment.get("status", {})
    if status.get("observedGeneration") == deployment["metadata"]["generation"]:
        for condition in status.get("conditions", []):
            if (condition["type"], condition["status"]) == ("ReplicaFailure", "True"):
                raise NeedsOperator(f"{condition['reason']}: {shorten(condition['message'])}")


def newest_warning(events: Sequence[Manifest]) -> Manifest | None:
    """Return the newest warning among one object's Events, or None if there has been progress since."""
    telling = [
        each for each in events if each.get("type") == "Warning" or each.get("reason") in PROGRESS_REASONS
    ]
    # Within one second, a warning is taken to have passed. If it has not, it is soon repeated.
    newest = max(telling, key=lambda each: (_last_seen(each), each.get("type") != "Warning"), default=None)
    return newest if newest and newest.get("type") == "Warning" else None


def _is_stalled(pod: Pod, manifest: Manifest) -> bool:
    """Return whether the pod has waited for a while, with no container running and no error of its own."""
    if (
        pod.phase != Phase.PENDING
        or pod.terminating_since
        or pod.reason not in {*NORMAL_REASONS, UNSCHEDULABLE}
    ):
        return False
    status = manifest.get("status", {})
    containers = (*status.get("initContainerStatuses", []), *status.get("containerStatuses", []))
    is_working = any("running" in each.get("state", {}) for each in containers)
    return not is_working and datetime.now(UTC) - pod.created_at > STALLED_AFTER


def _find_warnings(client: KubernetesClient, pod: Pod, manifest: Manifest) -> Iterator[Manifest | None]:
    """Yield the newest warning of each claim that may keep the pod from a node, and then the pod's own."""
    path = f"/api/v1/namespaces/{manifest['metadata']['namespace']}/events"

    def list_events(selector: str) -> list[Manifest]:
        return client.list_objects(path, fieldSelector=selector)["items"]

    if not pod.node and (pod.reason != UNSCHEDULABLE or "volume" in pod.message.lower()):
        for claim in _claim_names(manifest):
            yield newest_warning(
                list_events(f"involvedObject.kind=PersistentVolumeClaim,involvedObject.name={claim}")
            )
    if pod.reason != UNSCHEDULABLE:  # Its message is then that of the scheduler's Event already.
        events = list_events(f"involvedObject.uid={pod.uid}")
        yield newest_warning(
            [each for each in events if not (pod.node and each.get("reason") == "FailedScheduling")]
        )


def _quote(pod: Pod, manifest: Manifest, event: Manifest | None) -> Pod:
    """Return the pod with the Event's text, less the ids of other objects, which may be another tenant's."""
    if event is None:
        return pod
    own = ID.findall(" ".join([pod.ref.owner.id, *_claim_names(manifest)]))

    def hide(found: re.Match[str]) -> str:
        return found[0] if found[0] in own else "(hidden)"

    reason, message = (
        event.get("reason", "Warning"),
        shorten(ID.sub(hide, " ".join(event.get("message", "").split()))),
    )
    if pod.reason == UNSCHEDULABLE:
        return replace(pod, message=f"{reason}: {message}")
    return replace(pod, reason=reason, message=message)


def _claim_names(manifest: Manifest) -> Iterator[str]:
    """Yield the names of the claims that the pod mounts, with those that Kubernetes makes for it."""
    for volume in manifest["spec"].get("volumes", []):
        if "ephemeral" in volume:
            yield f"{manifest['metadata']['name']}-{volume['name']}"
        elif claim := volume.get("persistentVolumeClaim"):
            yield claim["claimName"]


def _last_seen(event: Manifest) -> datetime:
    """Return the second in which the Event last occurred. Its reporters use different fields for that."""
    times = (
        (event.get("series") or {}).get("lastObservedTime"),
        event.get("lastTimestamp"),
        event.get("eventTime"),
    )
    return datetime.fromisoformat(next(filter(None, times), event["metadata"]["creationTimestamp"])).replace(
        microsecond=0
    )
