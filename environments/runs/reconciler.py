"""Starts a queued run when it is its turn, and sees that someone attends one that has started."""

from django.db import transaction

from environments.controller import guests
from environments.runs import follower, queue
from environments.runs.attendant import Attendant
from environments.runs.models import Run, Workplace
from kimo.core.observability import heartbeats
from kimo.core.scheduling import deadlines

# A guest that is silent must not hold a worker, or one of the API's turns, for long.
PATIENCE_S = 0.5
State = Run.State


def reconcile(run_id: str, actor: str) -> None:
    if not (run := Run.objects.filter(pk=run_id).first()):
        return
    workplace = run.workplaces().get()
    if run.state == State.QUEUED:
        boot = living_boot(workplace)
        with transaction.atomic():
            workplace = queue.hold(run)
            queue.take_slot(run, workplace, queue.line_at(workplace), boot=boot, actor=actor)
    if run.due_at:
        deadlines.reschedule(run, is_settled=not (run.passing or workplace.guest))
    if run.boot and run.due_at:
        if heartbeats.is_beating(heartbeats.WATCH):
            follower.ask_to_follow(run.pk)
        else:
            Attendant(run, workplace, actor, PATIENCE_S).attend_briefly()


def living_boot(workplace: Workplace) -> str | None:
    """The guest to give a run to. Where a dead one would be replaced, the run must not be lost with it."""
    boot = workplace.guest_contact["boot"] if workplace.is_up and workplace.guest_contact else None
    if boot and workplace.outlives_guest:
        is_alive = not workplace.guest_wanted_since and guests.probe(workplace.guest, PATIENCE_S) == boot
        boot = boot if is_alive else None
    if boot is None:
        workplace.want_guest()
    return boot
