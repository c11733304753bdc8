"""Steps with pods that every kind takes in the same way."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from datetime import timedelta

from django.conf import settings
from django.utils import timezone
from msgspec.structs import replace

from environments.runtime import current
from environments.runtime.pod import Pod
from environments.runtime.spec import MAIN, Owner, PodRef
from environments.runtime.workloads import RuntimeUnavailable

CRASH_LOOP_LIMIT = timedelta(seconds=60)
# A node that rejects every pod at once must not be sent new ones as fast.
REPLACE_ENDED_AFTER = timedelta(seconds=5)
LAST_LINES = 20
LAST_CHARACTERS = 4000
SHORTEST_SECRET = 4


def list_and_label(owner: Owner) -> Sequence[Pod]:
    """Its pods. One that began as a spare is given its project's label on the way."""
    pods = current.workloads().list(owner.id)
    for pod in pods:
        if pod.ref.owner != owner and not pod.gone:
            current.workloads().assign(pod, owner.project)
    return [replace(pod, ref=replace(pod.ref, owner=owner)) for pod in pods]


def delete(pod: Pod) -> None:
    """Delete the pod, and by force once it is so far past its grace that its node must be dead."""
    timeout = timedelta(seconds=pod.grace_s + settings.FORCE_DELETE_AFTER_S)
    if pod.terminating_since is None:
        current.workloads().delete(pod)
    elif timezone.now() - pod.terminating_since > timeout:
        current.workloads().delete(pod, force=True)


def delete_and_release(pod: Pod) -> None:
    """Remove a pod that is done for good. A helper takes its policy and secrets with it."""
    if pod.ref.role != MAIN:
        current.workloads().release(pod.ref)
    delete(pod)


def release_helpers(owner_id: str) -> bool:
    """For an owner with no pods. A helper whose making was cut off has left a policy. Returns if one had."""
    refs = [ref for ref in current.workloads().attachments(owner_id) if ref.role != MAIN]
    for ref in refs:
        current.workloads().release(ref)
    return bool(refs)


def delete_dead(pods: Iterable[Pod]) -> None:
    """What a deployment leaves lying, or waits for in vain: evicted pods, and those on a dead node."""
    for pod in pods:
        if pod.terminating_since or (pod.ended and timezone.now() - pod.created_at > REPLACE_ENDED_AFTER):
            delete(pod)


def undeploy(ref: PodRef, pods: Sequence[Pod]) -> bool:
    """The policy goes last, so that no pod is without one. Returns whether nothing is left."""
    # A pod that is deleted in the instant after its Deployment is replaced all the same.
    if not current.workloads().withdraw(ref):
        for pod in pods:
            delete(pod)
    if not pods:
        current.workloads().release(ref)
    return not pods


def delete_orphans(kind: str, owner_id: str) -> None:
    """Remove the pods of an owner that has no row, and then their policies."""
    if undeploy(PodRef(Owner(kind, owner_id, "")), current.workloads().list(owner_id)):
        release_helpers(owner_id)


def tear_down(ref: PodRef, pods: Sequence[Pod]) -> bool:
    """Remove a bare pod for good, and then its policy. Returns whether nothing is left."""
    for pod in pods:
        delete_and_release(pod)
    if not pods:
        current.workloads().release(ref)
    return not pods


def last_log_lines(pod: Pod, secrets: Iterable[str] = ()) -> str:
    """What a pod said before its command exited, if it has."""
    return "" if pod.exit_code is None else tail(pod, LAST_LINES, LAST_CHARACTERS, secrets)


def tail(pod: Pod, lines: int, characters: int, secrets: Iterable[str] = ()) -> str:
    """The end of the output of the command or service at fault, fit to store and to show."""
    text = ""
    with suppress(RuntimeUnavailable):
        text = current.workloads().logs(pod, lines, pod.service)
    return redact(text, secrets).replace("\0", "")[-characters:]


def redact(text: str, secrets: Iterable[str]) -> str:
    """Line by line, because the tail of a log may begin in the middle of a secret."""
    lines = {line.strip() for secret in secrets for line in secret.splitlines()}
    for line in sorted(lines, key=len, reverse=True):
        if len(line) >= SHORTEST_SECRET:
            text = text.replace(line, "[secret]")
    return text
