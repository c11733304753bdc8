"""An early pass: Kimo's annotation that a new pod has passed its readiness check, ahead of the kubelet.

It is on the pod so that every reader sees the same. It counts until the kubelet reports, or should have.
"""

from contextlib import suppress
from typing import NamedTuple

from environments.runtime.kubernetes.containers import Manifest
from environments.runtime.kubernetes.manifests import EARLY_PASS
from environments.runtime.spec import MAIN


class ProbeWait(NamedTuple):
    """The state of a pod that lacks only the kubelet's probe of its main container to be ready."""

    stamp: str
    """Identifies this wait. It changes with a restart, and once the kubelet has reported the pod ready."""
    started_at: str
    passed_until: float
    """The Unix time at which the early pass expires, or 0 if this wait has had none."""


def read_probe_wait(pod: Manifest) -> ProbeWait | None:
    """Return the pod's ProbeWait, or None unless it allows an early pass and lacks only its main probe."""
    metadata, status = pod["metadata"], pod.get("status", {})
    annotation = metadata.get("annotations", {}).get(EARLY_PASS)
    if annotation is None or "deletionTimestamp" in metadata or pod["spec"].get("readinessGates"):
        return None
    unready = [each for each in status.get("containerStatuses", []) if not each.get("ready")]
    if [each["name"] for each in unready] != [MAIN] or not status.get("podIP"):
        return None
    if status.get("phase") != "Running" or not (running := unready[0].get("state", {}).get("running")):
        return None
    ready: Manifest = next((each for each in status.get("conditions", []) if each["type"] == "Ready"), {})
    stamp = f"{unready[0]['restartCount']}/{ready.get('lastTransitionTime')}"
    annotated_stamp, _, until = annotation.partition(" ")
    with suppress(ValueError):
        return ProbeWait(stamp, running["startedAt"], float(until) if annotated_stamp == stamp else 0)
    return None
