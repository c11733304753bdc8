"""An early pass: Kimo's note on a new pod that its readiness check has passed, ahead of the kubelet.

It is on the pod so that every reader sees the same. It counts until the kubelet speaks, or should have.
"""

from contextlib import suppress
from typing import NamedTuple

from environments.runtime.kubernetes.containers import Manifest
from environments.runtime.kubernetes.manifests import EARLY_PASS
from environments.runtime.spec import MAIN


class Wait(NamedTuple):
    """A pod lacks nothing but the kubelet's probe of its main container."""

    stamp: str
    """It differs after a restart, and once the kubelet has called the pod ready."""
    started_at: str
    passed_until: float


def wait_of(pod: Manifest) -> Wait | None:
    metadata, status = pod["metadata"], pod.get("status", {})
    note = metadata.get("annotations", {}).get(EARLY_PASS)
    if note is None or "deletionTimestamp" in metadata or pod["spec"].get("readinessGates"):
        return None
    unready = [each for each in status.get("containerStatuses", []) if not each.get("ready")]
    if [each["name"] for each in unready] != [MAIN] or not status.get("podIP"):
        return None
    if status.get("phase") != "Running" or not (running := unready[0].get("state", {}).get("running")):
        return None
    ready: Manifest = next((each for each in status.get("conditions", []) if each["type"] == "Ready"), {})
    stamp = f"{unready[0]['restartCount']}/{ready.get('lastTransitionTime')}"
    noted, _, until = note.partition(" ")
    with suppress(ValueError):
        return Wait(stamp, running["startedAt"], float(until) if noted == stamp else 0)
    return None


def note(pod: Manifest, text: str) -> Manifest:
    return {"metadata": {"uid": pod["metadata"]["uid"], "annotations": {EARLY_PASS: text}}}
