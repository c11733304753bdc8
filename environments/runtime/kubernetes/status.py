"""From Kubernetes objects to what Kimo knows of a pod."""

import time
from datetime import datetime, timedelta

from msgspec.structs import replace

from environments.runtime.kubernetes import early, manifests
from environments.runtime.kubernetes.containers import (
    FROZEN_CPU,
    PRELUDE,
    SCRATCH,
    SEEDER,
    SERVICE_PREFIX,
    Manifest,
)
from environments.runtime.pod import NEVER_RAN, Phase, Pod, combine, prelude_error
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
    by_name = {each["name"]: each for each in spec["containers"]}
    main = by_name.get(MAIN, {})
    declared = main.get("ports", [])
    names = metadata.get("annotations", {}).get(manifests.PORT_NAMES, "").split(",")
    pod = Pod(
        ref=read_ref(manifest),
        uid=metadata["uid"],
        name=metadata.get("name", ""),
        created_at=datetime.fromisoformat(metadata["creationTimestamp"]),
        phase=Phase(status["phase"]) if status.get("phase") in list(Phase) else Phase.PENDING,
        node=spec.get("nodeName", ""),
        node_address=status.get("hostIP", ""),
        ip=status.get("podIP", ""),
        ports={name: port["containerPort"] for name, port in zip(names, declared, strict=False)},
        frozen=any(map(_is_frozen, (main, _containers(status)[0]))),
        loses_workspace=any(volume["name"] == SCRATCH for volume in spec.get("volumes", [])),
        grace_s=spec.get("terminationGracePeriodSeconds", 0),
        services=tuple(
            name.removeprefix(SERVICE_PREFIX) for name in by_name if name.startswith(SERVICE_PREFIX)
        ),
        terminating_since=_terminating_since(metadata),
    )
    pod = _with_prelude(pod, manifest)
    views = [_view(pod, status, each, conditions.get("PodScheduled")) for each in _containers(status)]
    is_ready = conditions.get("Ready", {}).get("status") == "True" or _has_passed_early(manifest)
    return replace(combine(views), ready=is_ready)


def _has_passed_early(manifest: Manifest) -> bool:
    wait = early.wait_of(manifest)
    return wait is not None and time.time() < wait.passed_until


def _containers(status: Manifest) -> list[Manifest]:
    """Kimo's, with the main one first. An admission webhook may have added others."""
    by_name = {each["name"]: each for each in status.get("containerStatuses", [])}
    services = [each for name, each in by_name.items() if name.startswith(SERVICE_PREFIX)]
    seeding = [
        each
        for each in status.get("initContainerStatuses", [])
        if each["name"] in (SEEDER, PRELUDE)
        and each.get("state", {}).get("terminated", {}).get("exitCode") != 0
    ]
    return [by_name.get(MAIN, {}), *services, *seeding]


def _with_prelude(pod: Pod, manifest: Manifest) -> Pod:
    prelude = next(
        (each for each in _containers(manifest.get("status", {})) if each.get("name") == PRELUDE), {}
    )
    state = prelude.get("state", {})
    if "running" in state:
        return replace(pod, awaits=manifest["metadata"].get("annotations", {}).get(manifests.AWAITS, ""))
    ending = state.get("terminated") or prelude.get("lastState", {}).get("terminated")
    if not (ending and ending["exitCode"]) or pod.terminating_since:
        return pod
    return replace(pod, prelude_error=prelude_error(ending.get("message", ""), ending["exitCode"]))


def _is_frozen(container: Manifest) -> bool:
    """By its spec, which is what was asked for, or by its status, which is what its node has done."""
    return (container.get("resources") or {}).get("limits", {}).get("cpu") == FROZEN_CPU


def _view(pod: Pod, status: Manifest, container: Manifest, scheduling: Manifest | None) -> Pod:
    name, state = container.get("name", ""), container.get("state", {})
    last_exit = state.get("terminated") or container.get("lastState", {}).get("terminated") or {}
    start_error = last_exit.get("message", "") if last_exit.get("reason") in NEVER_RAN else ""
    causes = [status, state.get("waiting"), state.get("terminated"), scheduling]
    cause: Manifest = next((each for each in causes if each and each.get("reason")), {})
    return replace(
        pod,
        ready=container.get("ready", False),
        service=name.removeprefix(SERVICE_PREFIX) if name.startswith(SERVICE_PREFIX) else "",
        restarts=container.get("restartCount", 0),
        reason=cause.get("reason", ""),
        message=_shortened(cause.get("message", "")),
        exit_code=last_exit.get("exitCode"),
        start_error=_shortened(start_error),
        out_of_memory=last_exit.get("reason") == "OOMKilled",
    )


def _shortened(message: str) -> str:
    """Each layer of a node wraps the error of the one below, so the cause is at the end."""
    half = MAX_MESSAGE // 2
    return message if len(message) <= MAX_MESSAGE else f"{message[:half]}…{message[-half:]}"


def _terminating_since(metadata: Manifest) -> datetime | None:
    if deadline := metadata.get("deletionTimestamp"):
        grace = timedelta(seconds=metadata.get("deletionGracePeriodSeconds", 0))
        return datetime.fromisoformat(deadline) - grace
    return None
