"""Tells from a pod's Kubernetes object whether the CPU limit of a freeze is known to hold."""

from environments.runtime.kubernetes.containers import FROZEN_CPU, Manifest

# A kubelet sets these while it cannot make a resize, or has not finished it.
RESIZE_CONDITIONS = ("PodResizePending", "PodResizeInProgress")
NOT_LOWERED_YET = "Its node has not lowered its CPU limit yet"


def has_frozen_cpu(container: Manifest) -> bool:
    """Return whether a container's spec (what was asked) or status (what was done) has the frozen CPU."""
    return (container.get("resources") or {}).get("limits", {}).get("cpu") == FROZEN_CPU


def explain_freeze_problem(manifest: Manifest) -> str:
    """Return why a frozen pod may still have its CPU, or "" if its kubelet has limited all of it."""
    spec, status = manifest["spec"], manifest.get("status", {})
    init_containers = spec.get("initContainers", [])
    sidecars = [each for each in init_containers if each.get("restartPolicy") == "Always"]
    containers = [*spec["containers"], *sidecars]
    if unlimited := [each["name"] for each in containers if not has_frozen_cpu(each)]:
        return f"The CPU limit of its container {unlimited[0]} has not been lowered"
    statuses = [*status.get("containerStatuses", []), *status.get("initContainerStatuses", [])]
    limited = {each["name"] for each in statuses if has_frozen_cpu(each)}
    if any(each["name"] not in limited for each in containers):
        return _explain_resize(status) or NOT_LOWERED_YET
    # A sandbox such as gVisor keeps only to the limit of the whole pod, and a debug container has no other.
    is_debugged = any(
        "running" in each.get("state", {}) for each in status.get("ephemeralContainerStatuses", [])
    )
    if not (spec.get("runtimeClassName") or is_debugged):
        return ""
    # That limit is never less than an init container's, which cannot be resized, plus the class's overhead.
    if not all(map(has_frozen_cpu, init_containers)):
        return "Its pod keeps the CPU limit of the init container that prepared it"
    if "cpu" in spec.get("overhead", {}):
        return "Its pod keeps the CPU that its RuntimeClass adds as overhead"
    return _explain_resize(status)  # The kubelet lowers the pod's limit after those of the containers.


def _explain_resize(status: Manifest) -> str:
    """Return what the pod's conditions say of an unfinished resize, or "" if they tell of none."""
    for condition in status.get("conditions", []):
        if condition["type"] in RESIZE_CONDITIONS and condition.get("status") == "True":
            cause = ": ".join(filter(None, [condition.get("reason"), condition.get("message", "")[:300]]))
            return NOT_LOWERED_YET + (f" ({cause})" if cause else "")
    return ""
