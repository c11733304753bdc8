"""Runs take a workplace's slots in turn.

Whoever starts or ends a run holds the workplace's row, as its own arrows do. So none starts in a
workplace that has ended, and no slot falls free unnoticed.
"""

from collections.abc import Callable
from typing import Any

from django.db import transaction

from environments.runs.models import ExecTarget, Run, without_output
from kimo.core.db.state_machine import Columns, Condition
from kimo.core.scheduling.controllers import enqueue_reconcile
from kimo.core.scheduling.deadlines import due_soon

State = Run.State
# Each unfinished run's id, oldest first, with its slot if it has one.
Line = dict[str, int | None]


def hold(run: Run) -> ExecTarget:
    return run.target_queryset().select_for_update(no_key=True).get()


def line_at(target: ExecTarget) -> Line:
    return dict(target.unfinished_runs().values_list("pk", "slot"))


def take_slot(run: Run, target: ExecTarget, line: Line, *, boot: str | None, actor: str) -> None:
    """Start it if it is its turn, and the guest that the caller has found is still the one."""
    slot = _offers(target, line).get(run.pk)
    if slot is None:
        run.due_at = None  # Until `promote`.
        Run.objects.filter(pk=run.pk, state=State.QUEUED).update(due_at=None)
    elif boot and boot == (target.guest_contact or {}).get("boot"):
        run.transition_to(Run.start, reason="started", actor=actor, slot=slot, boot=boot)


def promote(target: ExecTarget) -> None:
    """With its row held: call up those whose turn it is."""
    if next_ids := list(_offers(target, line_at(target))):
        Run.objects.filter(pk__in=next_ids).update(due_at=due_soon())
        for run_id in next_ids:
            enqueue_reconcile(Run.kind, run_id)


@transaction.atomic(savepoint=False)
def end(run: Run, transition: Callable[..., Columns], *where: Condition, **outcome: Any) -> bool:
    target = hold(run)
    if won := run.transition_to(transition, *where, **outcome):
        target.touch()
        promote(target)
    return won


def cancel_all(target: ExecTarget, *, reason: str, detail: str, actor: str, **only: str) -> None:
    """With its row held. Whoever ends the workplace sees to the processes."""
    for run in without_output(target.unfinished_runs().filter(**only)):
        run.transition_to(Run.cancel, reason=reason, detail=detail, actor=actor)


def _offers(target: ExecTarget, line: Line) -> dict[str, int]:
    free = [slot for slot in range(target.run_slots) if slot not in line.values()] if target.is_up else []
    return dict(zip((run_id for run_id, slot in line.items() if slot is None), free, strict=False))
