"""Operations on pods that all kinds of workload share."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from datetime import timedelta

from django.conf import settings
from django.utils import timezone
from msgspec.structs import replace

from environments.controller.redaction import redact_excerpt
from environments.runtime import current
from environments.runtime.pod import Phase, Pod
from environments.runtime.spec import MAIN, Owner, PodRef
from environments.runtime.workloads import RuntimeUnavailable

CRASH_LOOP_LIMIT = timedelta(seconds=60)
# A node that rejects every pod at once must not be sent new ones as fast.
REPLACE_ENDED_AFTER = timedelta(seconds=5)
MAX_LOG_LINES = 20
MAX_LOG_CHARACTERS = 4000


def start_timeout() -> timedelta:
    """Return how long a pod has to become ready."""
    return timedelta(seconds=settings.START_DEADLINE_S)


def find(pods: Iterable[Pod], ref: PodRef) -> Pod | None:
    """Return the pod with this owner, role and generation, or None."""
    return next((pod for pod in pods if pod.ref == ref), None)


def list_and_label(owner: Owner) -> Sequence[Pod]:
    """Return the owner's pods, after giving its project's label to any that began as a spare."""
    pods = current.workloads().list(owner.id)
    for pod in pods:
        if pod.ref.owner != owner and not pod.ended_or_terminating:
            current.workloads().set_project(pod, owner.project)
    return [replace(pod, ref=replace(pod.ref, owner=owner)) for pod in pods]


def delete(pod: Pod) -> None:
    """Delete the pod, and by force once it is so far past its grace that its node must be dead."""
    timeout = timedelta(seconds=pod.grace_s + settings.FORCE_DELETE_AFTER_S)
    if pod.terminating_since is None:
        current.workloads().delete(pod)
    elif timezone.now() - pod.terminating_since > timeout:
        current.workloads().delete(pod, force=True)


def delete_and_release(*pods: Pod) -> None:
    """Delete pods that will not be replaced. A helper's network policy and secrets are removed first."""
    for pod in pods:
        if pod.ref.role != MAIN:
            current.workloads().release(pod.ref)
        delete(pod)


def release_helpers(owner_id: str) -> bool:
    """Remove the policies and secrets left by helpers of an owner with no pods. Returns if there were any."""
    refs = [ref for ref in current.workloads().list_attachments(owner_id) if ref.role != MAIN]
    for ref in refs:
        current.workloads().release(ref)
    return bool(refs)


def delete_dead(pods: Iterable[Pod]) -> None:
    """Delete those of the pods that ended and are not brand new, or are stuck terminating on a dead node."""
    for pod in pods:
        if pod.terminating_since or (pod.ended and timezone.now() - pod.created_at > REPLACE_ENDED_AFTER):
            delete(pod)


def undeploy(ref: PodRef, pods: Sequence[Pod]) -> bool:
    """Remove a deployment, then its pods, and last their network policy. Returns whether nothing is left."""
    # A pod that is deleted in the instant after its Deployment is replaced all the same.
    if not current.workloads().undeploy(ref):
        for pod in pods:
            delete(pod)
    if not pods:
        current.workloads().release(ref)
    return not pods


def delete_orphans(kind: str, owner_id: str) -> None:
    """Remove the pods of an owner that has no row, and then their policies."""
    pods = current.workloads().list(owner_id)
    # A spare that has run may have been claimed just before a restore, and then holds somebody's work.
    spares = (pod for pod in pods if pod.ref.role == MAIN and not pod.ref.owner.project)
    if any(pod.phase == Phase.PENDING and not pod.terminating_since for pod in spares):
        current.volumes().delete_workspace(owner_id)
    if undeploy(PodRef(Owner(kind, owner_id, "")), pods):
        release_helpers(owner_id)


def tear_down(ref: PodRef, pods: Sequence[Pod]) -> bool:
    """Delete bare pods, or once there are none, their network policy. Returns whether nothing is left."""
    delete_and_release(*pods)
    if not pods:
        current.workloads().release(ref)
    return not pods


def last_log_lines(pod: Pod, secrets: Iterable[str] = ()) -> str:
    """Return the redacted end of the pod's output if its command has exited, and otherwise nothing."""
    return "" if pod.exit_code is None else tail(pod, MAX_LOG_LINES, MAX_LOG_CHARACTERS, secrets)


def tail(pod: Pod, lines: int, characters: int, secrets: Iterable[str] = ()) -> str:
    """Return the redacted end of the failing command's or service's output, or nothing in an outage."""
    text = ""
    with suppress(RuntimeUnavailable):
        text = current.workloads().logs(pod, lines, pod.service)
    return redact_excerpt(text.replace("\0", ""), secrets)[-characters:]
