"""The operations on runs: create, cancel, fail and prune."""

import time
from contextlib import suppress
from datetime import datetime

from django.db import transaction
from django.db.models import Q

from environments.runs import follower, output, queue, reconciler
from environments.runs.driver import RunDriver
from environments.runs.models import ExecTarget, Run, without_output
from kimo.core import crypto
from kimo.core.db.connections import DATABASE_ERRORS
from kimo.core.db.ids import new_id
from kimo.core.errors import InvalidTransition, QuotaExceeded
from kimo.ops import retention
from projects import quotas
from projects.models import Project

MAX_UNFINISHED = 1000
# Most commands end within this time, and then need no help from the watcher.
LINGER_S = 0.03


def create(
    target: ExecTarget,
    command: list[str],
    *,
    actor: str,
    env: dict[str, str],
    cwd: str,
    stdin: str,
    keep_stdin_open: bool,
    timeout_ms: int,
    is_awaited: bool,
    code: str = "",
    context: str = "",
    language: str = "",
) -> Run:
    """Queue a run, and start it on commit if a slot and the guest are ready. Return the run.

    With a `context`, it runs `code` there, and `command` is empty. With `is_awaited`, wait a moment for a
    quick run to end. Raises InvalidTransition if the workload accepts no runs, and QuotaExceeded if it has
    too many unfinished ones or the storage quota is exceeded.
    """
    quotas.check_storage(target.organization_id, target.project_id)
    run = Run(
        id=new_id(Run.id_prefix),
        organization_id=target.organization_id,
        project_id=target.project_id,
        target_kind=target.kind,
        target_id=target.pk,
        argv=command,
        code=code,
        context=context,
        language=language,
        cwd=cwd,
        timeout_ms=timeout_ms,
    )
    run.sealed_input = crypto.seal([env, None if keep_stdin_open else stdin], run.pk)
    boot = reconciler.find_live_boot(target)
    with transaction.atomic():
        target = queue.lock_target(run)
        if not target.accepts_runs:
            raise InvalidTransition(f"This {target.kind} takes no runs: it is {target.state}.")
        if len(slots := queue.load_slots(target)) >= MAX_UNFINISHED:
            raise QuotaExceeded(f"There can be {MAX_UNFINISHED} unfinished runs in one {target.kind}.")
        run.save_new(reason="queued", actor=actor)
        slots = queue.load_slots(target) if context else slots | {run.pk: None}
        queue.start_if_next(run, target, slots, boot=boot, actor=actor)
        if run.boot:
            transaction.on_commit(lambda: _drive(run, target, actor, LINGER_S if is_awaited else 0))
        elif run.due_at:
            run.enqueue_reconcile()
    return run


def cancel(run: Run, *, actor: str, detail: str = "Cancelled on request") -> None:
    """Cancel the run, and kill its processes on commit. The output stored so far is kept."""
    outcome = {"reason": "client_delete", "detail": detail, "actor": actor}
    run.retry_on_conflict(lambda: queue.end(run, Run.cancel, **outcome))
    transaction.on_commit(lambda: _drive(run, run.target_queryset().get(), actor))


def prune(project: Project, before: datetime) -> tuple[int, bool]:
    """Delete a batch of the project's runs that ended before then. Returns how many, and if more remain."""
    old = Q(organization=project.organization_id, project=project, ended_at__lt=before, due_at=None)
    deleted = retention.delete_batch(retention.Rule(Run, lambda cutoff: old, before_delete=output.delete))
    return deleted, Run.objects.filter(old).exists()


def kill_cancelled(target: ExecTarget, actor: str) -> None:
    """Kill the processes of cancelled runs before a pause, after which the guest may not answer.

    This gives up after a short time. Whatever is left is killed at the resume.
    """
    cancelled = Run.objects.filter(target_id=target.pk, state=Run.State.CANCELLED, due_at__isnull=False)
    deadline = time.monotonic() + reconciler.GUEST_TIMEOUT_S
    for run in cancelled:
        if time.monotonic() >= deadline:
            break
        RunDriver(run, target, actor, reconciler.GUEST_TIMEOUT_S).drive_briefly()


def fail_out_of_memory(target: ExecTarget, actor: str) -> None:
    """Fail the running runs of a workload whose pod ran out of memory. Its row must be locked."""
    for run in without_output(target.unfinished_runs().filter(state=Run.State.RUNNING)):
        run.transition_to(Run.fail, reason="oom", detail="The pod ran out of memory", actor=actor)


def _drive(run: Run, target: ExecTarget, actor: str, linger_s: float = 0) -> None:
    """Drive the run for a few calls to its guest, and leave the rest to the watcher.

    Database errors are ignored, so that a committed change does not seem to have failed. The run stays due.
    """
    driver = RunDriver(run, target, actor, reconciler.GUEST_TIMEOUT_S)
    with suppress(*DATABASE_ERRORS):
        driver.drive_briefly(linger_s)
    if run.is_transitional or driver.needs_polling:
        follower.request_following(run.pk)
