"""What can be done to a run."""

import time
from contextlib import suppress
from itertools import takewhile

from django.db import transaction

from environments.runs import follower, queue, reconciler
from environments.runs.driver import RunDriver
from environments.runs.models import ExecTarget, Run, without_output
from kimo.core import crypto
from kimo.core.db.connections import DATABASE_ERRORS
from kimo.core.db.ids import new_id
from kimo.core.errors import InvalidTransition, QuotaExceeded

DEFAULT_TIMEOUT_MS = 3600_000
MAX_UNFINISHED = 1000
# Most commands end within this, and then never need another process.
LINGER_S = 0.03


def create(
    target: ExecTarget,
    command: list[str],
    *,
    actor: str,
    env: dict[str, str] | None = None,
    cwd: str = "",
    stdin: str = "",
    keep_stdin_open: bool = False,
    timeout_ms: int = DEFAULT_TIMEOUT_MS,
    is_awaited: bool = False,
) -> Run:
    run = Run(
        id=new_id(Run.id_prefix),
        organization_id=target.organization_id,
        project_id=target.project_id,
        target_kind=target.kind,
        target_id=target.pk,
        argv=command,
        cwd=cwd,
        timeout_ms=timeout_ms,
    )
    run.sealed_input = crypto.seal([env or {}, None if keep_stdin_open else stdin], run.pk)
    boot = reconciler.living_boot(target)
    with transaction.atomic():
        target = queue.hold(run)
        if not target.takes_runs:
            raise InvalidTransition(f"This {target.kind} takes no runs: it is {target.state}.")
        if len(line := queue.line_at(target)) >= MAX_UNFINISHED:
            raise QuotaExceeded(f"There can be {MAX_UNFINISHED} unfinished runs in one {target.kind}.")
        run.save_new(reason="queued", actor=actor)
        queue.take_slot(run, target, line | {run.pk: None}, boot=boot, actor=actor)
        if run.boot:
            transaction.on_commit(lambda: _attend(run, target, actor, LINGER_S if is_awaited else 0))
        elif run.due_at:
            run.enqueue_reconcile()
    return run


def cancel(run: Run, *, actor: str, detail: str = "Cancelled on request") -> None:
    """Its processes are killed, and the output that Kimo has stays."""
    outcome = {"reason": "client_delete", "detail": detail, "actor": actor}
    run.retry_on_conflict(lambda: queue.end(run, Run.cancel, **outcome))
    transaction.on_commit(lambda: _attend(run, run.target_queryset().get(), actor))


def kill_cancelled(target: ExecTarget, actor: str) -> None:
    """Before a pause, after which its guest may not answer. What is left over is killed at the resume."""
    alive = Run.objects.filter(target_id=target.pk, state=Run.State.CANCELLED, due_at__isnull=False)
    deadline = time.monotonic() + reconciler.PATIENCE_S
    for run in takewhile(lambda _: time.monotonic() < deadline, alive):
        RunDriver(run, target, actor, reconciler.PATIENCE_S).attend_briefly()


def fail_for_memory(target: ExecTarget, actor: str) -> None:
    """With its row held: fail the runs that were running when its whole pod ran out of memory."""
    for run in without_output(target.unfinished_runs().filter(state=Run.State.RUNNING)):
        run.transition_to(Run.fail, reason="oom", detail="The pod ran out of memory", actor=actor)


def _attend(run: Run, target: ExecTarget, actor: str, linger_s: float = 0) -> None:
    """What has been committed must not look as if it had failed. The run stays due."""
    driver = RunDriver(run, target, actor, reconciler.PATIENCE_S)
    with suppress(*DATABASE_ERRORS):
        driver.attend_briefly(linger_s)
    if run.is_transitional or driver.has_more:
        follower.ask_to_follow(run.pk)
