"""From Kubernetes objects to what Kimo knows of a pod, as pure functions."""

from datetime import datetime, timedelta

from environments.runtime.kubernetes import manifests
from environments.runtime.kubernetes.manifests import Manifest
from environments.runtime.pod import NEVER_RAN, Phase, Pod
from environments.runtime.spec import MAIN, Owner, PodRef

MAX_MESSAGE = 500


def read_ref(manifest: Manifest) -> PodRef:
    labels = manifest["metadata"]["labels"]
    owner = Owner(*(labels.get(name, "") for name in (manifests.KIND, manifests.OWNER, manifests.PROJECT)))
    generation = labels.get(manifests.GENERATION, "")
    return PodRef(owner, labels.get(manifests.ROLE, MAIN), int(generation) if generation.isdecimal() else 0)


def read_pod(manifest: Manifest) -> Pod:
    metadata, spec, status = manifest["metadata"], manifest["spec"], manifest.get("status", {})
    conditions = {condition["type"]: condition for condition in status.get("conditions", [])}
    # An admission webhook may have added containers of its own.
    container: Manifest = next(
        (each for each in status.get("containerStatuses", []) if each["name"] == MAIN), {}
    )
    declared: list = next((each.get("ports", []) for each in spec["containers"] if each["name"] == MAIN), [])
    names = metadata.get("annotations", {}).get(manifests.PORT_NAMES, "").split(",")
    state = container.get("state", {})
    last_exit = state.get("terminated") or container.get("lastState", {}).get("terminated") or {}
    start_error = last_exit.get("message", "") if last_exit.get("reason") in NEVER_RAN else ""
    causes = [status, state.get("waiting"), state.get("terminated"), conditions.get("PodScheduled")]
    cause: Manifest = next((each for each in causes if each and each.get("reason")), {})
    return Pod(
        ref=read_ref(manifest),
        uid=metadata["uid"],
        created_at=datetime.fromisoformat(metadata["creationTimestamp"]),
        phase=Phase(status["phase"]) if status.get("phase") in list(Phase) else Phase.PENDING,
        node=spec.get("nodeName", ""),
        ip=status.get("podIP", ""),
        ports={name: port["containerPort"] for name, port in zip(names, declared, strict=False)},
        ready=conditions.get("Ready", {}).get("status") == "True",
        restarts=container.get("restartCount", 0),
        reason=cause.get("reason", ""),
        message=cause.get("message", "")[:MAX_MESSAGE],
        exit_code=last_exit.get("exitCode"),
        start_error=start_error[:MAX_MESSAGE],
        out_of_memory=last_exit.get("reason") == "OOMKilled",
        terminating_since=_terminating_since(metadata),
    )


def _terminating_since(metadata: Manifest) -> datetime | None:
    if deadline := metadata.get("deletionTimestamp"):
        grace = timedelta(seconds=metadata.get("deletionGracePeriodSeconds", 0))
        return datetime.fromisoformat(deadline) - grace
    return None
