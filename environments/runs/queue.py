"""Runs take a workplace's slots in turn.

Whoever starts or ends a run holds the workplace's row, as its own arrows do. So none starts in a
workplace that has ended, and no slot falls free unnoticed.
"""

from collections.abc import Callable
from typing import Any

from django.db import transaction

from environments.controller import tasks
from environments.runs.models import Run, Workplace, without_output
from kimo.core.db.state_machine import Columns, Condition
from kimo.core.scheduling.deadlines import soon
from kimo.core.scheduling.tasks import enqueue

State = Run.State
# Each unfinished run's id, oldest first, with its slot if it has one.
Line = dict[str, int | None]


def hold(run: Run) -> Workplace:
    return run.workplaces().select_for_update(no_key=True).get()


def line_at(workplace: Workplace) -> Line:
    return dict(workplace.unfinished_runs().values_list("pk", "slot"))


def take_slot(run: Run, workplace: Workplace, line: Line, *, boot: str | None, actor: str) -> None:
    """Start it if it is its turn, and the guest that the caller has found is still the one."""
    slot = _offers(workplace, line).get(run.pk)
    if slot is None:
        run.due_at = None  # Until `promote`.
        Run.objects.filter(pk=run.pk, state=State.QUEUED).update(due_at=None)
    elif boot and boot == (workplace.guest_contact or {}).get("boot"):
        run.move(Run.start, reason="started", actor=actor, slot=slot, boot=boot)


def promote(workplace: Workplace) -> None:
    """With its row held: call up those whose turn it is."""
    if next_ids := list(_offers(workplace, line_at(workplace))):
        Run.objects.filter(pk__in=next_ids).update(due_at=soon())
        for run_id in next_ids:
            enqueue(tasks.reconcile, Run.kind, run_id)


@transaction.atomic(savepoint=False)
def end(run: Run, arrow: Callable[..., Columns], *where: Condition, **outcome: Any) -> bool:
    workplace = hold(run)
    if won := run.move(arrow, *where, **outcome):
        workplace.touch()
        promote(workplace)
    return won


def cancel_all(workplace: Workplace, *, reason: str, detail: str, actor: str, **only: str) -> None:
    """With its row held. Whoever ends the workplace sees to the processes."""
    for run in without_output(workplace.unfinished_runs().filter(**only)):
        run.move(Run.cancel, reason=reason, detail=detail, actor=actor)


def _offers(workplace: Workplace, line: Line) -> dict[str, int]:
    free = (
        [slot for slot in range(workplace.run_slots) if slot not in line.values()] if workplace.is_up else []
    )
    return dict(zip((run_id for run_id, slot in line.items() if slot is None), free, strict=False))
