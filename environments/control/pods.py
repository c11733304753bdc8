"""Steps with pods that every kind takes in the same way."""

from collections.abc import Iterable
from contextlib import suppress
from datetime import timedelta

from django.conf import settings
from django.utils import timezone

from environments.runtime import current
from environments.runtime.pod import Pod
from environments.runtime.workloads import RuntimeUnavailable

LAST_LINES = 20
LAST_CHARACTERS = 4000
SHORTEST_SECRET = 4


def remove(pod: Pod) -> None:
    """Delete the pod, and by force once it has been terminating for so long that its node must be dead."""
    if pod.terminating_since is None:
        current.workloads().delete(pod)
    elif timezone.now() - pod.terminating_since > timedelta(seconds=settings.FORCE_DELETE_AFTER_S):
        current.workloads().delete(pod, force=True)


def last_words(pod: Pod, secrets: Iterable[str] = ()) -> str:
    """The end of the pod's output, fit to store and to show."""
    text = ""
    if pod.exit_code is not None:
        with suppress(RuntimeUnavailable):
            text = current.workloads().logs(pod, LAST_LINES)
    return redact(text, secrets).replace("\0", "")[-LAST_CHARACTERS:]


def redact(text: str, secrets: Iterable[str]) -> str:
    """Line by line, because the tail of a log may begin in the middle of a secret."""
    lines = {line.strip() for secret in secrets for line in secret.splitlines()}
    for line in sorted(lines, key=len, reverse=True):
        if len(line) >= SHORTEST_SECRET:
            text = text.replace(line, "[secret]")
    return text
