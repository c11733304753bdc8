"""Reads a pod's status from its Kubernetes object."""

import time
from datetime import datetime, timedelta

from msgspec.structs import replace

from environments.runtime.kubernetes import containers, early_pass, image_volumes, manifests, pod_egress
from environments.runtime.kubernetes.containers import Manifest
from environments.runtime.kubernetes.cpu_limit import explain_freeze_problem, has_frozen_cpu
from environments.runtime.pod import (
    PULL_ERROR_REASONS,
    START_ERROR_REASONS,
    DebugContainerStatus,
    Phase,
    Pod,
    merge_container_views,
    summarize_init_error,
)
from environments.runtime.spec import MAIN, Owner, PodRef

MAX_MESSAGE_CHARS = 500


def read_ref(manifest: Manifest) -> PodRef:
    """Return the owner, role and generation that an object's labels give."""
    labels = manifest["metadata"]["labels"]
    owner = Owner(*(labels.get(name, "") for name in (manifests.KIND, manifests.OWNER, manifests.PROJECT)))
    generation = labels.get(manifests.GENERATION, "")
    return PodRef(owner, labels.get(manifests.ROLE, MAIN), int(generation) if generation.isdecimal() else 0)


def read_pod(manifest: Manifest) -> Pod:
    """Return the Pod for a Kubernetes pod object, with the status of its container that is worst off."""
    metadata, spec, status = manifest["metadata"], manifest["spec"], manifest.get("status", {})
    conditions = {condition["type"]: condition for condition in status.get("conditions", [])}
    by_name, statuses = {each["name"]: each for each in spec["containers"]}, _container_statuses(status)
    main, annotations = by_name.get(MAIN, {}), metadata.get("annotations", {})
    ports = zip(annotations.get(manifests.PORT_NAMES, "").split(","), main.get("ports", []), strict=False)
    is_frozen = has_frozen_cpu(main) or has_frozen_cpu(statuses[0])
    pod = Pod(
        ref=read_ref(manifest),
        uid=metadata["uid"],
        name=metadata.get("name", ""),
        created_at=datetime.fromisoformat(metadata["creationTimestamp"]),
        phase=Phase(status["phase"]) if status.get("phase") in list(Phase) else Phase.PENDING,
        node=spec.get("nodeName", ""),
        node_address=status.get("hostIP", ""),
        ip=status.get("podIP", ""),
        ports={name: port["containerPort"] for name, port in ports},
        frozen=is_frozen,
        freeze_problem=explain_freeze_problem(manifest) if is_frozen else "",
        loses_workspace=any(volume["name"] == containers.SCRATCH for volume in spec.get("volumes", [])),
        allows_debugging=any(volume["name"] == containers.DEBUG for volume in spec.get("volumes", [])),
        allows_exec=manifests.ALLOWS_EXEC in annotations,
        egress=pod_egress.read(annotations),
        debug_containers=tuple(
            _read_debug_status(each, status) for each in spec.get("ephemeralContainers", [])
        ),
        grace_s=spec.get("terminationGracePeriodSeconds", 0),
        services=tuple(filter(None, map(containers.service_name, by_name))),
        terminating_since=_terminating_since(metadata),
    )
    pod = _with_init_status(pod, statuses, annotations)
    for each in list(statuses):
        if unknown := image_volumes.read_unknown_volumes(each.get("name", ""), _last_exit(each)):
            pod = replace(pod, unknown_volumes=unknown)
            statuses.remove(each)  # Its exit is a report, and no failure of the workload.
    views = [_container_view(pod, status, each, conditions.get("PodScheduled")) for each in statuses]
    is_ready = conditions.get("Ready", {}).get("status") == "True" or _has_passed_early(manifest)
    return replace(merge_container_views(views), ready=is_ready)


def _read_debug_status(container: Manifest, pod_status: Manifest) -> DebugContainerStatus:
    """Return whether an ephemeral container is under way, has succeeded, or has failed and why."""
    name, statuses = container["name"], pod_status.get("ephemeralContainerStatuses", [])
    state: Manifest = next((each.get("state", {}) for each in statuses if each["name"] == name), {})
    if ending := state.get("terminated"):
        code = ending.get("exitCode")
        return DebugContainerStatus(
            name, summarize_init_error(ending.get("message", ""), code) if code else ""
        )
    waiting = state.get("waiting", {})
    if waiting.get("reason") in PULL_ERROR_REASONS:
        cause = shorten(waiting.get("message", waiting["reason"]))
        return DebugContainerStatus(name, f"The image cannot be pulled ({cause})")
    return DebugContainerStatus(name)


def _has_passed_early(manifest: Manifest) -> bool:
    """Return whether Kimo has annotated the pod as ready ahead of its kubelet, and that has not expired."""
    wait = early_pass.read_probe_wait(manifest)
    return wait is not None and time.time() < wait.passed_until


def _container_statuses(status: Manifest) -> list[Manifest]:
    """Return the statuses of the main container, the services, and the init containers yet to succeed.

    Containers that an admission webhook has added are left out.
    """
    by_name = {each["name"]: each for each in status.get("containerStatuses", [])}
    services = [each for name, each in by_name.items() if containers.service_name(name)]
    unfinished_init = [
        each
        for each in status.get("initContainerStatuses", [])
        if containers.is_own_init_container(each["name"])
        and each.get("state", {}).get("terminated", {}).get("exitCode") != 0
    ]
    return [by_name.get(MAIN, {}), *services, *unfinished_init]


def _with_init_status(pod: Pod, statuses: list[Manifest], annotations: dict[str, str]) -> Pod:
    """Return the pod with the snapshot that its init container waits for, or with that container's error."""
    init = next((each for each in statuses if each.get("name") == containers.INIT_CONTAINER), {})
    if "running" in init.get("state", {}):
        return replace(pod, awaited_snapshot=annotations.get(manifests.AWAITED_SNAPSHOT, ""))
    explained = (init, *(each for each in statuses if each.get("name") == containers.MOUNT_POINTS))
    last_exit = next((each for each in map(_last_exit, explained) if each.get("exitCode")), None)
    if not last_exit or pod.terminating_since:
        return pod
    return replace(pod, init_error=summarize_init_error(last_exit.get("message", ""), last_exit["exitCode"]))


def _last_exit(container: Manifest) -> Manifest:
    """Return the details of a container's latest exit, or an empty dict if it has not exited."""
    state, last_state = container.get("state", {}), container.get("lastState", {})
    return state.get("terminated") or last_state.get("terminated") or {}


def _container_view(pod: Pod, status: Manifest, container: Manifest, scheduling: Manifest | None) -> Pod:
    """Return the pod with one container's readiness, restarts, reason and last exit filled in."""
    name, state, last_exit = container.get("name", ""), container.get("state", {}), _last_exit(container)
    start_error = last_exit.get("message", "") if last_exit.get("reason") in START_ERROR_REASONS else ""
    causes = [status, state.get("waiting"), state.get("terminated"), scheduling]
    cause: Manifest = next((each for each in causes if each and each.get("reason")), {})
    return replace(
        pod,
        ready=container.get("ready", False),
        service=containers.service_name(name),
        restarts=container.get("restartCount", 0),
        reason=cause.get("reason", ""),
        message=shorten(cause.get("message", "")),
        exit_code=last_exit.get("exitCode"),
        start_error=shorten(start_error),
        out_of_memory=last_exit.get("reason") == "OOMKilled",
    )


def shorten(message: str) -> str:
    """Cut the middle out of a long error message. The cause is at its end, under each layer's prefix."""
    half = MAX_MESSAGE_CHARS // 2
    return message if len(message) <= MAX_MESSAGE_CHARS else f"{message[:half]}…{message[-half:]}"


def _terminating_since(metadata: Manifest) -> datetime | None:
    """Return when the object's deletion was requested, or None if it was not."""
    if deadline := metadata.get("deletionTimestamp"):
        grace = timedelta(seconds=metadata.get("deletionGracePeriodSeconds", 0))
        return datetime.fromisoformat(deadline) - grace
    return None
