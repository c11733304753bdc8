"""The queue of a workload's runs, which get its slots in order of creation.

The runs of one context take turns, and hold no slot while they wait.

Whoever starts or ends a run locks the workload's row, as the workload's own transitions do. So no run
starts in a workload that has ended, and no slot becomes free unnoticed.
"""

from collections.abc import Callable
from typing import Any

from django.db import transaction

from environments.runs.models import ExecTarget, Run, without_output
from kimo.core.db.state_machine import Columns, Condition
from kimo.core.scheduling.controllers import enqueue_reconcile
from kimo.core.scheduling.deadlines import due_soon

State = Run.State
SlotsByRun = dict[str, int | None]
# In place of a slot, for a queued run that must wait for an earlier run of its context.
BLOCKED = -1


def lock_target(run: Run) -> ExecTarget:
    """Lock and return the run's workload. Call it in a transaction."""
    return run.target_queryset().select_for_update(no_key=True).get()


def load_slots(target: ExecTarget) -> SlotsByRun:
    """Return the slot of each unfinished run, oldest first. A queued run has None or BLOCKED."""
    rows = list(target.unfinished_runs().values_list("pk", "slot", "context"))
    slots, busy = {}, {context for _, slot, context in rows if slot is not None}
    for run_id, slot, context in rows:
        slots[run_id] = BLOCKED if context and slot is None and context in busy else slot
        busy.add(context)
    return slots


def start_if_next(run: Run, target: ExecTarget, slots: SlotsByRun, *, boot: str | None, actor: str) -> None:
    """Start the run if a slot is free for it, and `boot` is still the boot id of the workload's guest.

    With no slot, the run stops being due. The workload's row must be locked.
    """
    slot = _assign_free_slots(target, slots).get(run.pk)
    if slot is None:
        run.due_at = None  # It becomes due again when a slot is free for it.
        Run.objects.filter(pk=run.pk, state=State.QUEUED).update(due_at=None)
    elif boot and boot == (target.guest_contact or {}).get("boot"):
        run.transition_to(Run.start, reason="started", actor=actor, slot=slot, boot=boot)


def enqueue_next(target: ExecTarget) -> None:
    """Enqueue a reconcile of each queued run that a slot is free for. The workload's row must be locked."""
    if next_ids := list(_assign_free_slots(target, load_slots(target))):
        Run.objects.filter(pk__in=next_ids).update(due_at=due_soon())
        for run_id in next_ids:
            enqueue_reconcile(Run.kind, run_id)


@transaction.atomic(savepoint=False)
def end(run: Run, transition: Callable[..., Columns], *where: Condition, **outcome: Any) -> bool:
    """Take the run's final transition, and return whether it won. If so, pass its slot on to the next run."""
    target = lock_target(run)
    if has_ended := run.transition_to(transition, *where, **outcome):
        target.touch()
        enqueue_next(target)
    return has_ended


def cancel_unfinished(target: ExecTarget, *, reason: str, detail: str, actor: str, **filters: str) -> None:
    """Cancel the workload's unfinished runs that match `filters`, killing nothing. Its row must be locked."""
    for run in without_output(target.unfinished_runs().filter(**filters)):
        run.transition_to(Run.cancel, reason=reason, detail=detail, actor=actor)


def _assign_free_slots(target: ExecTarget, slots: SlotsByRun) -> dict[str, int]:
    """Return a free slot for each of the oldest queued runs, or nothing while the workload is not up."""
    if not target.is_up:
        return {}
    free = [slot for slot in range(target.run_slots) if slot not in slots.values()]
    queued = [run_id for run_id, slot in slots.items() if slot is None]
    return dict(zip(queued, free, strict=False))
