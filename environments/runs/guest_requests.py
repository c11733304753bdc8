"""The steps of a workload's reconcile that start its guest, or its file server, on request."""

from collections.abc import Sequence
from datetime import timedelta

from django.db import transaction
from django.db.models import Q
from django.utils import timezone

from environments.controller import guests, helper_pods, pod_actions
from environments.controller.guests import Contact, GuestFailed, GuestNotReady
from environments.controller.helper_pods import HelperResult
from environments.runs import queue
from environments.runs.file_servers import FileServerOwner
from environments.runs.models import ExecTarget, Run, without_output
from environments.runtime.pod import Pod
from environments.runtime.spec import PodSpec
from kimo.core.scheduling import deadlines

# Longer than Kubernetes takes to notice a dead node, which would be the truer cause.
MAX_GUEST_SILENCE = timedelta(seconds=90)


def requeue_delay(target: ExecTarget) -> timedelta:
    """Return the delay before the next reconcile: short only just after a guest has been requested.

    Checking a silent guest blocks a worker, so a workload must not be able to force many checks.
    """
    since = target.guest_wanted_since
    is_recent = since and timezone.now() - since < deadlines.CLAIM_TIMEOUT
    return guests.RETRY_AFTER if is_recent else deadlines.REQUEUE_AFTER


def start_if_requested(target: ExecTarget, pod: Pod) -> Contact | None:
    """Start the guest and return its contact, or return None if none is requested or it is not ready.

    Raises GuestFailed if it cannot be started, or has not answered for MAX_GUEST_SILENCE.
    """
    if not target.guest_wanted_since:
        return None
    try:
        return guests.start(pod, known=target.guest_contact)
    except guests.CircuitOpen:
        pass
    except GuestNotReady as error:
        if is_request_overdue(target):
            raise GuestFailed(error.message) from None
    return None


def is_request_overdue(target: ExecTarget) -> bool:
    """Return whether a guest has been requested for longer than MAX_GUEST_SILENCE."""
    since = target.guest_wanted_since
    return since is not None and timezone.now() - since > MAX_GUEST_SILENCE


@transaction.atomic
def record_contact(target: ExecTarget, contact: Contact, pod: Pod, actor: str) -> None:
    """Save the guest's contact, fail the runs of any earlier guest, and enqueue the next queued runs."""
    if target.update_if_current(**target.cleared_guest_columns() | {"guest_contact": contact}):
        lost = target.unfinished_runs().filter(state=Run.State.RUNNING).exclude(boot=contact["boot"])
        reason, detail = "guest_panic", "The guest died"
        if pod.out_of_memory:
            reason, detail = "oom", "The pod ran out of memory"
        for run in without_output(lost):
            run.transition_to(Run.fail, reason=reason, detail=detail, actor=actor)
        queue.enqueue_next(target)


@transaction.atomic
def record_failure(target: ExecTarget, problem: str, actor: str) -> None:
    """Save why the guest cannot be started, fail the running runs, and cancel the queued ones."""
    if target.update_if_current(**target.cleared_guest_columns() | {"guest_problem": problem}):
        for run in without_output(target.unfinished_runs()):
            transition = Run.fail if run.state == Run.State.RUNNING else Run.cancel
            run.transition_to(transition, reason="guest_panic", detail=problem, actor=actor)


@transaction.atomic
def record_loss(target: ExecTarget, cause: str, actor: str) -> None:
    """Forget a guest that has ended with its pod or container, and cancel its runs. Queued runs stay queued.

    Nothing is changed if another guest has been recorded since the workload was read.
    """
    if target.update_if_current(Q(guest_contact=target.guest_contact), **target.cleared_guest_columns()):
        cancel_running(target, cause, actor)


def cancel_running(target: ExecTarget, cause: str, actor: str) -> None:
    """Cancel the runs of a guest that is gone, and pass their slots on. The row must be locked."""
    queue.cancel_unfinished(
        target, reason="session_ended", detail=cause, actor=actor, state=Run.State.RUNNING
    )
    queue.enqueue_next(target)


def run_file_server(target: FileServerOwner, spec: PodSpec | None, pods: Sequence[Pod]) -> HelperResult:
    """Run the file server's pod, delete the other `pods`, and save its address. With no spec, only delete."""
    helper, contact = helper_pods.run_only(spec, pods), None
    if helper.pod and helper.pod.is_running and target.may_use_file_server:
        contact = {**guests.address_in(helper.pod), "generation": helper.pod.ref.generation}
    if contact != target.files_contact:
        target.update_if_current(files_contact=contact, due_at=deadlines.due_soon())
    pod_actions.delete_dead([helper.pod] if helper.pod else [])
    return helper
