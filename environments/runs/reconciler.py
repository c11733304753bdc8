"""Starts a queued run when it is its turn, and sees that someone attends one that has started."""

from django.db import transaction

from environments.controller import guests
from environments.runs import follower, queue
from environments.runs.driver import RunDriver
from environments.runs.models import ExecTarget, Run
from kimo.core.observability import heartbeats
from kimo.core.scheduling import deadlines

# A guest that is silent must not hold a worker, or one of the API's turns, for long.
PATIENCE_S = 0.5
State = Run.State


def reconcile(run_id: str, actor: str) -> None:
    if not (run := Run.objects.filter(pk=run_id).first()):
        return
    target = run.target_queryset().get()
    if run.state == State.QUEUED:
        boot = living_boot(target)
        with transaction.atomic():
            target = queue.hold(run)
            queue.take_slot(run, target, queue.line_at(target), boot=boot, actor=actor)
    if run.due_at:
        deadlines.reschedule(run, is_settled=not (run.is_transitional or target.guest))
    if run.boot and run.due_at:
        if heartbeats.is_beating(heartbeats.WATCH):
            follower.ask_to_follow(run.pk)
        else:
            RunDriver(run, target, actor, PATIENCE_S).attend_briefly()


def living_boot(target: ExecTarget) -> str | None:
    """The guest to give a run to. Where a dead one would be replaced, the run must not be lost with it."""
    boot = target.guest_contact["boot"] if target.is_up and target.guest_contact else None
    if boot and target.outlives_guest:
        is_alive = not target.guest_wanted_since and guests.probe(target.guest, PATIENCE_S) == boot
        boot = boot if is_alive else None
    if boot is None:
        target.want_guest()
    return boot
