"""Reads and follows a workload's log, with its secrets redacted."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import aclosing, suppress

from environments.controller import pod_actions
from environments.controller.redaction import redact, redact_excerpt
from environments.runtime import current
from environments.runtime.log_lines import MAX_LOG_LINE_BYTES, LogLines
from environments.runtime.pod import Pod
from environments.runtime.spec import MAIN
from environments.workloads.models import Workload
from kimo.core.crypto import SecretUnreadable
from kimo.core.db.connections import in_thread
from kimo.core.errors import Invalid
from kimo.core.scheduling.fairness import FairExecutor
from kimo.core.scheduling.notifications import notifier

readers = FairExecutor(2, "logs")


def read(workload: Workload, lines: int, service: str = "") -> str:
    """Return the last lines of the newest pod's log, or else those saved from the last pod that crashed."""
    if service and service not in {each.name for each in workload.definition.services}:
        raise Invalid.field("service", f"The template has no service named {service!r}.")
    pod = _find_newest_pod(workload)
    text = redact_excerpt(current.workloads().logs(pod, lines, service), workload.secrets) if pod else ""
    return text or "".join(workload.last_logs.splitlines(keepends=True)[-lines:])


async def follow(
    workload: Workload, lines: int, service: str = "", after: int | None = None, cursors: bool = False
) -> AsyncIterator[bytes]:
    """Yield the last `lines`, or all past the cursor `after`, and then each new line of each pod in turn.

    It waits while the workload has no pod, and ends once the workload has ended or failed.
    """
    secrets: set[str] = set()
    cursor_by_pod: dict[str, int] = {}
    tail, has_output = lines if after is None else None, bool(after)
    async for _ in notifier.changes(workload.pk, poll_s=1):
        pod = await in_thread(readers, _refresh, workload, secrets)
        if pod and (workload.needs_pod or pod.uid in cursor_by_pod):
            # Cursors can come from a node's clock, so `after` is not carried over to a later pod.
            cursor = cursor_by_pod.setdefault(pod.uid, 0 if cursor_by_pod else after or 0)
            is_first = True
            async with aclosing(current.workloads().follow_logs(pod, service, tail, cursor)) as batches:
                async for batch in batches:
                    if batch:
                        cursor_by_pod[pod.uid], has_output = batch[-1][0], True
                        yield await asyncio.to_thread(_render, batch, secrets, cursors, is_first)
                        is_first = False
        elif workload.last_logs and not has_output:
            has_output = True
            saved = [(1, line) for line in workload.last_logs.encode().splitlines()[-lines:]]
            yield _render(saved, secrets, cursors)
        if workload.state not in workload.live_states or workload.state == "failed":
            return
        tail = None


def _refresh(workload: Workload, secrets: set[str]) -> Pod | None:
    """Return the newest pod, after reloading the workload and adding its current secrets to `secrets`."""
    pod = _find_newest_pod(workload)  # First, so that the pod has no secret that is newer than the row.
    workload.refresh_from_db()
    secrets.update(workload.secrets)
    return pod


def _find_newest_pod(workload: Workload) -> Pod | None:
    """Return the newest main pod, or None if the workload needs none: it may then lack the pod's secrets."""
    pods = current.workloads().list(workload.pk) if workload.needs_pod else []
    main_pods = (pod for pod in pods if pod.ref.role == MAIN)
    return max(main_pods, key=lambda pod: (pod.ref.generation, not pod.ended_or_terminating), default=None)


def _render(batch: LogLines, secrets: set[str], cursors: bool, is_first: bool = False) -> bytes:
    """Return the lines as UTF-8 with the secrets redacted. With `cursors`, each starts with its cursor.

    The first batch of a log may begin within a line, since a kubelet stores a long line in pieces.
    """
    redacted = redact(b"\n".join(line for _, line in batch).decode(errors="replace"), secrets)
    rendered: list[str] = []
    for (cursor, line), text in zip(batch, redacted.split("\n"), strict=True):
        if len(line) > MAX_LOG_LINE_BYTES:
            # Its last characters go too, in case they are too few to be recognized as a secret's first.
            text = redact_excerpt(line.decode(errors="replace"), secrets)
            text = text[: -1 - max(map(len, secrets), default=0)] + " [line cut]"
        elif is_first and not rendered:
            text = redact_excerpt(line.decode(errors="replace") + "\n", secrets).removesuffix("\n")
        rendered.append(f"{cursor} {text}\n" if cursors else f"{text}\n")
    return "".join(rendered).encode()


def last_log_lines(workload: Workload, pod: Pod | None) -> str:
    """Return the redacted end of the pod's log, or "" with no pod or if the secrets cannot be decrypted."""
    with suppress(SecretUnreadable):
        return pod_actions.last_log_lines(pod, workload.secrets) if pod else ""
    return ""
