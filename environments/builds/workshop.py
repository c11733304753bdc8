"""A pod that a step has to itself, and a command in it whose output goes to the build log."""

import asyncio
from collections.abc import Callable, Sequence
from typing import Any

from django.db import transaction

from environments.builds import deadline
from environments.builds.outcomes import Failed, Waiting
from environments.catalog import logs
from environments.catalog.models import Template
from environments.controller import guests, pod_actions
from environments.guest.answers import Ending
from environments.guest.client import Command, Guest
from environments.guest.link import Unreachable, plain
from environments.guest.program.wire import PIECE_BYTES
from environments.runtime import current
from environments.runtime.pod import CRASHES, Phase, Pod
from environments.runtime.spec import Owner, PodRef, PodSpec
from environments.snapshots import lifecycle as snapshots
from environments.workloads import pod_addresses

MOST_PODS = 3
OUTPUT_BYTES = 16 * 2**20
READS_PER_LOOK = 8
LINGER_S = 0.2
LAST_CHARACTERS = 1000


def ref(template: Template, role: str) -> PodRef:
    return PodRef(Owner(Template.kind, template.pk, ""), role)


def pods_of(template_id: str) -> Sequence[Pod]:
    return current.workloads().list(template_id, builders=True)


def note(template: Template, **progress: Any) -> None:
    template.update_or_raise(progress=template.progress | progress)


def keep_last_words(template: Template, pod: Pod) -> str:
    if words := pod_actions.tail(pod, pod_actions.LAST_LINES, pod_actions.LAST_CHARACTERS).rstrip():
        logs.add_output(template, f"{words}\n".encode())
    return words


def running_pod(template: Template, spec: PodSpec) -> Pod:
    """It is made if need be. One that its node has lost is made again, and the step begins afresh."""
    pod = next((pod for pod in pods_of(template.pk) if pod.ref == spec.ref), None)
    if pod is None:
        _create(template, spec)
        raise Waiting("Its pod is being made")
    if template.progress.get("pod") != pod.uid:
        note(template, pod=pod.uid)
    has_crashed = (
        pod.out_of_disk or pod.over_limit or pod.out_of_memory or (pod.reason in CRASHES and not spec.restart)
    )
    if (pod.hopeless or has_crashed) and not pod.terminating_since:
        raise Failed(pod.explain() + _last_line(keep_last_words(template, pod)))
    if pod.gone:
        pod_actions.delete(pod)
        raise Waiting(pod.explain())
    if pod.ip:
        pod_addresses.take_address(pod)
    snapshots.serve([pod])
    if pod.phase != Phase.RUNNING:
        raise Waiting(pod.explain())
    return pod


def run(
    template: Template,
    spec: PodSpec,
    argv: Sequence[str],
    prepare: Callable[[Guest], None] = lambda guest: None,
) -> Guest:
    """Returns once the command has succeeded. The guest keeps it, so any porter can take it further."""
    pod, alone = running_pod(template, spec), spec.is_builder
    if "guest" not in template.progress:
        note(template, guest=guests.start(pod, alone=alone))
    contact = template.progress["guest"]
    guest = guests.reach(pod.ref, contact)
    try:
        if "offsets" not in template.progress:
            prepare(guest)
            # Into one stream, so that the log has both in their order.
            merged = ["sh", "-c", 'exec "$@" 2>&1', "sh", *argv]
            command = Command("step", merged, {}, "", OUTPUT_BYTES, max(deadline.left_s(template), 1))
            asyncio.run(guest.start(contact["boot"], command))
            note(template, offsets=[0, 0])
        ending = _follow(template, guest)
    except Unreachable:
        if guests.start(pod, alone=alone) != contact:
            raise Failed("Kimo's guest in its pod died. The command may have killed it") from None
        raise
    if ending.exit_code != 0:
        raise Failed(
            ". ".join(filter(None, [_cause(ending, template.progress.get("tail", "")), pod.failure_hint]))
        )
    return guest


def _create(template: Template, spec: PodSpec) -> None:
    if "pod" in template.progress:
        if (lost := template.progress.get("lost", 0) + 1) >= MOST_PODS:
            raise Failed(f"Its pod was lost {lost} times")
        with transaction.atomic():
            logs.say(template, "Its pod was lost, so this step begins again")
            template.update_if_current(progress={"lost": lost})
    current.workloads().create(spec)


def _follow(template: Template, guest: Guest) -> Ending:
    for _ in range(READS_PER_LOOK):
        template.check_lease()
        progress = asyncio.run(guest.read("step", template.progress["offsets"], LINGER_S, LINGER_S))
        if data := progress.stdout.data:
            text = data[-LAST_CHARACTERS:].decode(errors="replace").replace("\0", "")
            tail = template.progress.get("tail", "") + text
            with transaction.atomic():
                logs.add_output(template, data)
                note(template, offsets=[progress.stdout.offset + len(data), 0], tail=tail[-LAST_CHARACTERS:])
        if progress.ending:
            return progress.ending
        if len(data) < PIECE_BYTES:  # The next tick looks again. Meanwhile this thread is free.
            break
    raise Waiting("Its command is running")


def _cause(ending: Ending, tail: str) -> str:
    match ending.cause:
        case "timeout":
            return deadline.complaint()
        case "oom":
            return "It ran out of memory"
        case "start_error":
            return f"It cannot be started. {plain(ending.message)}"
    return f"It exited with code {ending.exit_code}{_last_line(tail)}"


def _last_line(output: str) -> str:
    line = plain(output.strip().rpartition("\n")[2][-300:])
    return f" ({line})" if line else ""
