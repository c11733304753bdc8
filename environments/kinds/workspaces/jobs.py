"""The helper pods that work on an environment's workspace, and what their outcomes mean."""

import logging
from collections.abc import Sequence

from django.db.models import F, Q

from environments.catalog.pods import seed_job
from environments.controller import helper_pods, pod_actions
from environments.controller.helper_pods import HelperResult
from environments.kinds.workspaces import updates
from environments.kinds.workspaces.models import Environment
from environments.kinds.workspaces.pods import updater_spec
from environments.runtime import current
from environments.runtime.pod import Pod
from environments.runtime.spec import FILE_SERVER, MAIN, UPDATER, PodRef, PodSpec
from environments.runtime.storage import FIRST_REVISION
from environments.snapshots import lifecycle as snapshots

# A kubelet makes the folder that a pod mounts, so no removal from before a late pod may count.
REMOVE_AGAIN = {"revision": FIRST_REVISION, "last_revision": F("last_revision") + 1}
State = Environment.State

log = logging.getLogger(__name__)


def next_job(environment: Environment, pods: Sequence[Pod], *, is_read: bool = False) -> PodSpec | None:
    """Return the helper that is to seed, update, prune or remove it. `is_read` means that a capture waits."""
    storage, owner = current.storage(), environment.owner
    if environment.state == State.DELETED:
        is_unused = not is_read and all(pod.ref.role == "remove" for pod in pods)
        return (
            storage.remove(owner, environment.last_revision) if environment.revision and is_unused else None
        )
    if not environment.revision:
        is_needed = environment.needs_pod or environment.receiving
        return seed_job(environment.started_template, owner, environment.snapshot_id) if is_needed else None
    if update := environment.receiving:
        return updater_spec(environment, update) if updates.has_files_to_send(update) else None
    in_use = [PodRef(owner, FILE_SERVER, environment.revision)]
    in_use += [PodRef(owner, MAIN, environment.generation)] if environment.needs_pod else []
    if has_leftovers(environment) and all(pod.ref in in_use or pod.ref.role == "prune" for pod in pods):
        return storage.prune(owner, keep=environment.revision, up_to=environment.last_revision)
    return None


def has_leftovers(environment: Environment) -> bool:
    if environment.state == State.DELETED:
        return environment.revision > 0
    return environment.revision > 0 and environment.pruned_revision < environment.last_revision


def record_outcome(
    environment: Environment, pods: Sequence[Pod], actor: str, *, is_read: bool = False
) -> None:
    """If the current job has ended, write down what that means."""
    for pod in pods:
        if pod.ref.role == UPDATER and pod.ref.generation <= environment.pruned_revision:
            environment.update_if_current(pruned_revision=pod.ref.generation - 1)  # It was made late.
    if environment.state == State.DELETED and not is_read and any(pod.ref.role != "remove" for pod in pods):
        environment.update_if_current(**REMOVE_AGAIN)
        environment.refresh_from_db(fields=["last_revision"])
    job = next_job(environment, pods, is_read=is_read)
    found = next((pod for pod in pods if job and pod.ref == job.ref), None)
    if found is None:
        return
    if (helper := helper_pods.check(found)).succeeded:
        _record_success(environment, found)
    elif helper.failed:
        record_failure(environment, found.ref, helper, actor)
    elif helper.is_blocked and environment.state == State.STARTING and helper.reason != environment.reason:
        environment.update_if_current(reason=helper.reason)


def record_failure(environment: Environment, job: PodRef, helper: HelperResult, actor: str) -> None:
    """Fail the update or the start that needed the helper. A failed clean-up is only logged, and retried."""
    if job.role in ("prune", "remove"):
        log.warning("Cannot %s the files of %s: %s", job.role, environment.pk, helper.message)
        return
    if update := environment.receiving:
        updates.fail(environment, update, f"The copy failed. {helper.reason}. {helper.logs}", actor)
    if job.role == "seed" and environment.state == State.STARTING:
        reason = f"Its workspace cannot be made. {helper.reason}"
        environment.transition_to(Environment.fail, reason=reason, actor=actor, last_logs=helper.logs)


def _record_success(environment: Environment, helper: Pod) -> None:
    job = helper.ref
    match job.role:
        case "seed":
            environment.update_if_current(Q(revision=0), revision=FIRST_REVISION)
            snapshots.let_go(environment.pk)
        case "prune":
            environment.update_if_current(
                Q(pruned_revision__lt=job.generation), pruned_revision=job.generation
            )
        case "remove":
            current.workloads().release(PodRef(environment.owner))
            snapshots.let_go(environment.pk)
            environment.update_if_current(
                Q(last_revision=job.generation), revision=0, pruned_revision=job.generation
            )
        case _:  # It serves calls until it is deleted, so something has stopped it. Another takes over.
            pod_actions.delete(helper)
