"""What a workplace's reconciler does when someone wants its guest."""

from collections.abc import Sequence
from datetime import timedelta

from django.db import transaction
from django.utils import timezone

from environments.controller import guests, helper_pods, pod_actions
from environments.controller.guests import Contact, GuestFailed, GuestNotReady
from environments.controller.helper_pods import HelperResult
from environments.runs import queue
from environments.runs.models import ExecTarget, Run, without_output
from environments.runtime.pod import Pod
from environments.runtime.spec import PodSpec
from kimo.core.scheduling import deadlines

# Longer than Kubernetes takes to notice a dead node, which would be the truer cause.
LONGEST_SILENCE = timedelta(seconds=90)


def next_look(target: ExecTarget) -> timedelta:
    """Soon at first. A look at a silent guest holds a worker, so a workload must not force many."""
    since = target.guest_wanted_since
    return (
        guests.RETRY
        if since and timezone.now() - since < deadlines.CLAIM_TIMEOUT
        else deadlines.REQUEUE_AFTER
    )


def answer_want(target: ExecTarget, pod: Pod) -> Contact | None:
    """The guest that answers now, started if need be. None while that is not wanted, or not known."""
    if not target.guest_wanted_since:
        return None
    try:
        return guests.start(pod, known=target.guest_contact)
    except guests.CircuitOpen:
        pass
    except GuestNotReady as delay:
        if timezone.now() - target.guest_wanted_since > LONGEST_SILENCE:
            raise GuestFailed(delay.message) from None
    return None


@transaction.atomic
def adopt(target: ExecTarget, contact: Contact, pod: Pod, actor: str) -> None:
    """The runs of any guest before it have ended with that."""
    if target.update_if_current(**target.without_guest() | {"guest_contact": contact}):
        lost = target.unfinished_runs().filter(state=Run.State.RUNNING).exclude(boot=contact["boot"])
        reason, detail = (
            ("oom", "The pod ran out of memory") if pod.out_of_memory else ("guest_panic", "The guest died")
        )
        for run in without_output(lost):
            run.transition_to(Run.fail, reason=reason, detail=detail, actor=actor)
        queue.promote(target)


@transaction.atomic
def give_up(target: ExecTarget, problem: str, actor: str) -> None:
    if target.update_if_current(**target.without_guest() | {"guest_problem": problem}):
        for run in without_output(target.unfinished_runs()):
            transition = Run.fail if run.state == Run.State.RUNNING else Run.cancel
            run.transition_to(transition, reason="guest_panic", detail=problem, actor=actor)


def run_file_server(target: ExecTarget, spec: PodSpec | None, pods: Sequence[Pod]) -> HelperResult:
    """Run the file server in place of `pods`, or with no spec only delete them, and record its address."""
    helper, contact = helper_pods.run_only(spec, pods), None
    if helper.pod and helper.pod.is_running and target.may_use_file_server:
        contact = {**guests.place_in(helper.pod), "generation": helper.pod.ref.generation}
    target.update_if_changed(files_contact=contact)
    pod_actions.delete_dead([helper.pod] if helper.pod else [])
    return helper
