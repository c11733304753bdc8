"""Takes a template through its steps, and clears its pods away."""

import shutil
from collections.abc import Callable, Sequence
from datetime import timedelta

import msgspec
from django.db import transaction

from environments.builds import builder, deadline, images, scanner, trials, workshop
from environments.builds.outcomes import Done, Failed, Waiting
from environments.catalog import lifecycle, logs, registries
from environments.catalog.models import Step, Template
from environments.controller import pod_actions
from environments.runtime import current
from environments.runtime.pod import Pod
from environments.runtime.spec import BUILDER, MAIN
from environments.snapshots import lifecycle as snapshots
from environments.snapshots.models import Snapshot
from kimo.core.errors import KimoError, Unavailable
from kimo.core.scheduling import deadlines
from kimo.core.storage import spool

ACTOR = "porter"
NEXT_LOOK = timedelta()
STEPS: dict[str, Callable[[Template], Done]] = {
    "build": builder.build,
    "resolve": images.resolve,
    "sbom": images.list_packages,
    "scan": scanner.scan,
    "sign": images.sign,
    "unpack": trials.unpack,
    "setup": trials.set_up,
    "boot": trials.boot,
}
ROLES = {"build": BUILDER, "setup": trials.SETUP_ROLE, "boot": MAIN}
UNDROPPED_STATES = (Snapshot.State.CREATING, Snapshot.State.UPLOADING, Snapshot.State.READY)
State = Template.State


def reconcile(template_id: str, actor: str) -> None:
    """Advance the template's build, unless another porter has its lease."""
    if not (template := Template.objects.filter(pk=template_id).first()):
        _dismiss_others(workshop.pods_of(template_id), None)
    elif template.take_lease():
        with template.renewing_lease():
            _advance(template)


def _advance(template: Template) -> None:
    """Take as many steps as need no waiting, and clean up after the last. Hold the template's lease."""
    try:
        while template.is_transitional and (step := template.next_step):
            _take(template, step)
        if template.is_transitional:
            lifecycle.finish(template, actor=ACTOR)
    except Waiting as delay:
        if (reason := f"The step {step and step.name} is under way. {delay}") != template.reason:
            template.update_if_current(reason=reason)
        deadlines.reschedule(template, is_settled=False, after=NEXT_LOOK)
        return
    except Failed as failure:
        with transaction.atomic():
            logs.say(template, reason := f"{step and step.name} failed: {failure}")
            template.transition_to(
                Template.fail, reason=f"The step {reason}", actor=ACTOR, cause=str(failure)
            )
    spool.remove(template.pk)
    if template.state == State.FAILED:
        shutil.rmtree(registries.stored_layout(template), ignore_errors=True)
    pods = workshop.pods_of(template.pk)
    _dismiss_others(pods, None)
    for role in () if pods else ROLES.values():  # Also for a pod that was lost.
        current.workloads().release(workshop.ref(template, role))
    deadlines.reschedule(template, is_settled=_drop_unused_snapshots(template) and not pods)


def _take(template: Template, step: Step) -> None:
    if deadline.has_passed(template):
        raise Failed(f"{deadline.complaint()}. {template.reason}")
    if step.state == Step.State.PENDING:
        _record(template, step, Done("", state=Step.State.RUNNING), f"{step.name} has begun")
    try:
        _dismiss_others(workshop.pods_of(template.pk), ROLES.get(step.name))
        done = STEPS[step.name](template)
    except spool.Full as shortage:
        raise Failed(shortage.message.rstrip(".")) from None
    except Unavailable as outage:
        raise Waiting(outage.message.rstrip(".")) from None
    except KimoError as refusal:
        raise Failed(refusal.message.rstrip(".")) from None
    except OSError as error:
        raise Failed(f"Kimo cannot work in KIMO_SPOOL: {error.strerror}") from None
    _record(template, step, done, f"{step.name} {done.state}: {done.detail}")


@transaction.atomic
def _record(template: Template, step: Step, done: Done, line: str) -> None:
    steps = [
        Step(step.name, done.state, done.detail) if each.name == step.name else each
        for each in template.steps
    ]
    logs.say(template, line)
    template.update_or_raise(
        stored_steps=msgspec.to_builtins(steps), progress={}, reason=f"The step {line}", **done.columns
    )


def _dismiss_others(pods: Sequence[Pod], role: str | None) -> None:
    for pod in pods:
        if pod.ref.role != role:
            pod_actions.delete_and_release(pod)


def _drop_unused_snapshots(template: Template) -> bool:
    """Returns whether none is left that has yet to be dropped."""
    kept = template.starting_snapshot_id if template.state != State.FAILED else ""
    unused = Snapshot.objects.filter(source_id=template.pk).exclude(pk=kept)
    for snapshot in unused.filter(state=Snapshot.State.READY):
        snapshot.transition_to(Snapshot.delete_data, reason="Its template has no use for it", actor=ACTOR)
        snapshots.enqueue_reconcile(snapshot.pk)
    return not unused.filter(state__in=UNDROPPED_STATES).exists()
