"""Runs a template version's build steps in order, and cleans up after the build."""

import shutil
from collections.abc import Callable
from datetime import timedelta

import msgspec
from django.db import transaction

from environments.builds import builder, deadline, images, scanner, step_pods, workspace_steps
from environments.builds.outcomes import StepFailed, StepResult, StepWaiting
from environments.catalog import lifecycle, logs, registries
from environments.catalog.models import BuildStep, Template
from environments.controller import pod_actions
from environments.runtime import current
from environments.runtime.spec import BUILDER, MAIN
from environments.snapshots import lifecycle as snapshots
from environments.snapshots.models import Snapshot
from kimo.core.errors import KimoError, Unavailable
from kimo.core.scheduling import deadlines
from kimo.core.storage import spool

ACTOR = "porter"
POLL_DELAY = timedelta()  # A waiting step is called again at the next tick.
STEP_FUNCTIONS: dict[str, Callable[[Template], StepResult]] = {
    "build": builder.build,
    "resolve": images.resolve,
    "sbom": images.list_packages,
    "scan": scanner.scan,
    "sign": images.sign,
    "unpack": workspace_steps.unpack,
    "setup": workspace_steps.set_up,
    "boot": workspace_steps.boot,
}
POD_ROLES = {"build": BUILDER, "setup": workspace_steps.SETUP_ROLE, "boot": MAIN}
LIVE_SNAPSHOT_STATES = (Snapshot.State.CREATING, Snapshot.State.UPLOADING, Snapshot.State.READY)
State = Template.State


def reconcile(template_id: str, actor: str) -> None:
    """Advance the template's build unless another porter has its lease, or delete its pods if it is gone."""
    if not (template := Template.objects.filter(pk=template_id).first()):
        pod_actions.delete_and_release(*step_pods.list_pods(template_id))
    elif template.take_lease():
        with template.renewing_lease():
            _advance(template)


def _advance(template: Template) -> None:
    """Run build steps until one has to wait. When the build has ended, delete its pods and temporary data.

    The version becomes ready or failed here. The caller must hold the template's lease.
    """
    step_name = None
    try:
        while template.is_transitional and (step := template.next_step):
            step_name = step.name
            _run_step(template, step)
        if template.is_transitional:
            lifecycle.finish(template, actor=ACTOR)
    except StepWaiting as wait:
        if (reason := f"The step {step_name} is under way. {wait}") != template.reason:
            template.update_if_current(reason=reason)
        deadlines.reschedule(template, is_settled=False, after=POLL_DELAY)
        return
    except StepFailed as error:
        line = f"{step_name} failed: {error}"
        with transaction.atomic():
            logs.add_status_line(template, line)
            template.transition_to(Template.fail, reason=f"The step {line}", actor=ACTOR, cause=str(error))
    spool.remove(template.pk)
    if template.state == State.FAILED:
        shutil.rmtree(registries.layout_path(template), ignore_errors=True)
    pods = step_pods.list_pods(template.pk)
    pod_actions.delete_and_release(*pods)
    if not pods:  # A pod that was lost may have left resources behind.
        for role in POD_ROLES.values():
            current.workloads().release(step_pods.pod_ref(template, role))
    deadlines.reschedule(template, is_settled=_delete_unused_snapshots(template) and not pods)


def _run_step(template: Template, step: BuildStep) -> None:
    """Delete other steps' pods, call this step, and save its result. Raises StepWaiting or `StepFailed`."""
    if deadline.seconds_left(template) < 0:
        raise StepFailed(f"{deadline.timeout_message()}. {template.reason}")
    if step.state == BuildStep.State.PENDING:
        _save_step(template, step, StepResult("", state=BuildStep.State.RUNNING), f"{step.name} has begun")
    try:
        for pod in step_pods.list_pods(template.pk):
            if pod.ref.role != POD_ROLES.get(step.name):
                pod_actions.delete_and_release(pod)
        result = STEP_FUNCTIONS[step.name](template)
    except spool.SpoolFull as error:
        raise StepFailed(error.message.rstrip(".")) from None
    except Unavailable as error:
        raise StepWaiting(error.message.rstrip(".")) from None
    except KimoError as error:
        raise StepFailed(error.message.rstrip(".")) from None
    except OSError as error:
        raise StepFailed(f"Kimo cannot work in KIMO_SPOOL: {error.strerror}") from None
    _save_step(template, step, result, f"{step.name} {result.state}: {result.detail}")


@transaction.atomic
def _save_step(template: Template, step: BuildStep, result: StepResult, line: str) -> None:
    """Write the step's new state and its result's columns, clear its progress, and log `line`."""
    steps = [
        BuildStep(step.name, result.state, result.detail) if each.name == step.name else each
        for each in template.steps
    ]
    logs.add_status_line(template, line)
    template.update_or_raise(
        stored_steps=msgspec.to_builtins(steps), progress={}, reason=f"The step {line}", **result.columns
    )


def _delete_unused_snapshots(template: Template) -> bool:
    """Delete the build's ready snapshots but its starting one, and return whether no unused one remains.

    A failed version keeps none.
    """
    kept_id = template.starting_snapshot_id if template.state != State.FAILED else ""
    unused = Snapshot.objects.filter(source_id=template.pk).exclude(pk=kept_id)
    for snapshot in unused.filter(state=Snapshot.State.READY):
        snapshot.transition_to(Snapshot.delete_data, reason="Its template has no use for it", actor=ACTOR)
        snapshots.enqueue_reconcile(snapshot.pk)
    return not unused.filter(state__in=LIVE_SNAPSHOT_STATES).exists()
