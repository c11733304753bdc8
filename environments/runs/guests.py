"""What a workplace's reconciler does when someone wants its guest."""

from datetime import timedelta

from django.db import transaction
from django.utils import timezone

from environments.controller import guests
from environments.controller.guests import CannotStart, Contact, NotYet
from environments.runs import queue
from environments.runs.models import Run, Workplace, without_output
from environments.runtime.pod import Pod
from kimo.core.scheduling import deadlines

# Longer than Kubernetes takes to notice a dead node, which would be the truer cause.
LONGEST_SILENCE = timedelta(seconds=90)


def next_look(workplace: Workplace) -> timedelta:
    """Soon at first. A look at a silent guest holds a worker, so a workload must not force many."""
    since = workplace.guest_wanted_since
    return guests.RETRY if since and timezone.now() - since < deadlines.LEASE else deadlines.RECHECK


def answer_want(workplace: Workplace, pod: Pod) -> Contact | None:
    """The guest that answers now, started if need be. None while that is not wanted, or not known."""
    if not workplace.guest_wanted_since:
        return None
    try:
        return guests.start(pod, known=workplace.guest_contact)
    except guests.NoTurn:
        pass
    except NotYet as delay:
        if timezone.now() - workplace.guest_wanted_since > LONGEST_SILENCE:
            raise CannotStart(delay.message) from None
    return None


@transaction.atomic
def adopt(workplace: Workplace, contact: Contact, pod: Pod, actor: str) -> None:
    """The runs of any guest before it have ended with that."""
    if workplace.amend(**workplace.without_guest() | {"guest_contact": contact}):
        lost = workplace.unfinished_runs().filter(state=Run.State.RUNNING).exclude(boot=contact["boot"])
        reason, detail = (
            ("oom", "The pod ran out of memory") if pod.out_of_memory else ("guest_panic", "The guest died")
        )
        for run in without_output(lost):
            run.move(Run.fail, reason=reason, detail=detail, actor=actor)
        queue.promote(workplace)


@transaction.atomic
def give_up(workplace: Workplace, problem: str, actor: str) -> None:
    if workplace.amend(**workplace.without_guest() | {"guest_problem": problem}):
        for run in without_output(workplace.unfinished_runs()):
            arrow = Run.fail if run.state == Run.State.RUNNING else Run.cancel
            run.move(arrow, reason="guest_panic", detail=problem, actor=actor)


def record_file_server(workplace: Workplace, pod: Pod | None) -> None:
    """Write down where the workplace's file server listens, or that none does."""
    contact = {**guests.place_in(pod), "generation": pod.ref.generation} if pod and pod.is_running else None
    workplace.note(files_contact=contact)
