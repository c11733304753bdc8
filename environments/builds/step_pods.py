"""Manages the pod of a build step, and runs a command there whose output goes to the build log."""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterable, Sequence
from typing import Any

from django.db import transaction

from environments.builds import deadline
from environments.builds.outcomes import StepFailed, StepWaiting
from environments.catalog import isolation, logs
from environments.catalog.models import Template
from environments.controller import guests, pod_actions
from environments.guest.channel import Unreachable, sanitize
from environments.guest.client import Command, Guest, Location
from environments.guest.program.wire import CHUNK_BYTES
from environments.guest.replies import Ending
from environments.runtime import current
from environments.runtime.pod import EXIT_REASONS, Phase, Pod
from environments.runtime.spec import Owner, PodRef, PodSpec
from environments.snapshots import lifecycle as snapshots
from environments.workloads import pod_addresses

MAX_POD_LOSSES = 3
MAX_OUTPUT_BYTES = 16 * 2**20
MAX_READS_PER_POLL = 8
LINGER_S = 0.2
TAIL_LENGTH = 1000


def pod_ref(template: Template, role: str) -> PodRef:
    return PodRef(Owner(Template.kind, template.pk, ""), role)


def list_pods(template_id: str) -> Sequence[Pod]:
    return current.workloads().list(template_id, builders=True)


def save_progress(template: Template, **progress: Any) -> None:
    """Merge these keys into the running step's saved progress. Raises LeaseLost if the lease is lost."""
    template.update_or_raise(progress=template.progress | progress)


def save_last_log_lines(template: Template, pod: Pod) -> str:
    """Copy the end of the pod's log to the build log, and return that text."""
    if lines := pod_actions.tail(pod, pod_actions.MAX_LOG_LINES, pod_actions.MAX_LOG_CHARACTERS).rstrip():
        logs.add_output(template, f"{lines}\n".encode())
    return lines


def ensure_running_pod(template: Template, spec: PodSpec) -> Pod:
    """Return the step's pod once it runs, creating it if need be. Raises StepWaiting until then.

    A lost pod is replaced, and the step restarts. Raises `StepFailed` if the pod crashes or can never start.
    """
    isolation.check_organization(template.organization_id)
    pod = pod_actions.find(list_pods(template.pk), spec.ref)
    if pod is None:
        _create_pod(template, spec)
        raise StepWaiting("Its pod is being made")
    if template.progress.get("pod") != pod.uid:
        save_progress(template, pod=pod.uid)
    hit_limit = pod.out_of_disk or pod.over_limit or pod.out_of_memory
    has_crashed = pod.reason in EXIT_REASONS and not spec.restart
    if (pod.cannot_start or hit_limit or has_crashed) and not pod.terminating_since:
        raise StepFailed(pod.describe_status() + _last_line_suffix(save_last_log_lines(template, pod)))
    if pod.ended_or_terminating:
        pod_actions.delete(pod)
        raise StepWaiting(pod.describe_status())
    if pod.ip:
        pod_addresses.clear_stale_routes(pod)
    snapshots.enqueue_restores([pod])
    if pod.phase != Phase.RUNNING:
        raise StepWaiting(pod.describe_status())
    return pod


def run_command(
    template: Template,
    spec: PodSpec,
    argv: Sequence[str],
    prepare: Callable[[Guest], None] = lambda guest: None,
) -> Guest:
    """Start `argv` in the step's pod, after `prepare`, or resume it. Return the guest once it has succeeded.

    Raises StepWaiting while it runs, and `StepFailed` if it fails. The guest keeps the command and its
    output, so any porter can resume the step.
    """
    pod, standalone = ensure_running_pod(template, spec), spec.is_builder
    if "guest" not in template.progress:
        save_progress(template, guest=guests.start(pod, standalone=standalone))
    contact = template.progress["guest"]
    guest = guests.get_client(pod.ref, contact)
    try:
        if "offsets" not in template.progress:
            prepare(guest)
            # Merge stderr into stdout, so that the log has their lines in order.
            merged = ["sh", "-c", 'exec "$@" 2>&1', "sh", *argv]
            timeout_s = max(deadline.seconds_left(template), 1)
            command = Command("step", merged, {}, "", MAX_OUTPUT_BYTES, timeout_s)
            asyncio.run(guest.start(contact["boot"], command))
            save_progress(template, offsets=[0, 0])
        ending = _poll_command(template, guest)
    except Unreachable:
        if guests.start(pod, standalone=standalone) != contact:
            raise StepFailed("Kimo's guest in its pod died. The command may have killed it") from None
        raise
    if ending.exit_code != 0:
        cause = _describe_failure(ending, template.progress.get("tail", ""))
        raise StepFailed(f"{cause}. {pod.failure_hint}" if pod.failure_hint else cause)
    return guest


def put_file(guest: Guest, target: Location, chunks: Iterable[bytes]) -> None:
    """Write the chunks to a file in the step's pod."""

    async def content() -> AsyncIterator[bytes]:
        for chunk in chunks:
            yield chunk

    asyncio.run(guest.put_file(target, content(), None))


def _create_pod(template: Template, spec: PodSpec) -> None:
    """Create the step's pod. If one was lost, reset the progress, or raise `StepFailed` after too many."""
    if "pod" in template.progress:
        if (lost := template.progress.get("lost", 0) + 1) >= MAX_POD_LOSSES:
            raise StepFailed(f"Its pod was lost {lost} times")
        with transaction.atomic():
            logs.add_status_line(template, "Its pod was lost, so this step begins again")
            template.update_if_current(progress={"lost": lost})
    current.workloads().create(spec)


def _poll_command(template: Template, guest: Guest) -> Ending:
    """Copy the command's new output to the build log, and return its ending, or raise StepWaiting."""
    for _ in range(MAX_READS_PER_POLL):
        template.check_lease()
        progress = asyncio.run(guest.read("step", template.progress["offsets"], LINGER_S, LINGER_S))
        if data := progress.stdout.data:
            text = data[-TAIL_LENGTH:].decode(errors="replace").replace("\0", "")
            tail = (template.progress.get("tail", "") + text)[-TAIL_LENGTH:]
            with transaction.atomic():
                logs.add_output(template, data)
                save_progress(template, offsets=[progress.stdout.offset + len(data), 0], tail=tail)
        if progress.ending:
            return progress.ending
        if len(data) < CHUNK_BYTES:  # Free this thread until the next tick polls again.
            break
    raise StepWaiting("Its command is running")


def _describe_failure(ending: Ending, tail: str) -> str:
    match ending.cause:
        case "timeout":
            return deadline.timeout_message()
        case "oom":
            return "It ran out of memory"
        case "start_error":
            return f"It cannot be started. {sanitize(ending.message)}"
    return f"It exited with code {ending.exit_code}{_last_line_suffix(tail)}"


def _last_line_suffix(output: str) -> str:
    """Return the output's last line as " (line)", to append to a message, or "" if there is none."""
    line = sanitize(output.strip().rpartition("\n")[2][-300:])
    return f" ({line})" if line else ""
