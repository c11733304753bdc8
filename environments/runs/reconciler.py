"""The reconciler of runs."""

from django.db import transaction

from environments.controller import guests
from environments.runs import follower, queue
from environments.runs.driver import RunDriver
from environments.runs.models import ExecTarget, Run
from kimo.core.observability import heartbeats
from kimo.core.scheduling import deadlines

# A silent guest must not block a worker, or a thread of the API, for long.
GUEST_TIMEOUT_S = 0.5
State = Run.State


def reconcile(run_id: str, actor: str) -> None:
    """Start a queued run if it is next. Pass a started one to the watcher, or drive it if that is down."""
    if not (run := Run.objects.filter(pk=run_id).first()):
        return
    target = run.target_queryset().get()
    if run.state == State.QUEUED:
        boot = find_live_boot(target)
        with transaction.atomic():
            target = queue.lock_target(run)
            queue.start_if_next(run, target, queue.load_slots(target), boot=boot, actor=actor)
    if run.due_at:
        deadlines.reschedule(run, is_settled=not (run.is_transitional or target.guest))
    if run.boot and run.due_at:
        if heartbeats.is_beating(heartbeats.WATCH):
            follower.request_following(run.pk)
        else:
            RunDriver(run, target, actor, GUEST_TIMEOUT_S).drive_briefly()


def find_live_boot(target: ExecTarget) -> str | None:
    """Return the boot id of the workload's guest, or else request a guest and return None.

    If the workload would replace a dead guest, probe the guest first, so that no run is lost with it.
    """
    boot = target.guest_contact["boot"] if target.is_up and target.guest_contact else None
    if boot and target.outlives_guest:
        is_alive = not target.guest_wanted_since and guests.probe(target.guest, GUEST_TIMEOUT_S) == boot
        boot = boot if is_alive else None
    if boot is None:
        target.request_guest()
    return boot
