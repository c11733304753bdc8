"""The helper pods that work on an environment's workspace, and what their outcomes mean."""

import logging
from collections.abc import Sequence

from django.db.models import F, Q

from environments.catalog.pods import seed_job
from environments.controller import pod_actions
from environments.kinds.workspaces import updates
from environments.kinds.workspaces.models import Environment
from environments.kinds.workspaces.pods import updater_spec
from environments.runtime import current
from environments.runtime.pod import Phase, Pod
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
            environment.amend(pruned_revision=pod.ref.generation - 1)  # It was made late.
    if environment.state == State.DELETED and not is_read and any(pod.ref.role != "remove" for pod in pods):
        environment.amend(**REMOVE_AGAIN)
        environment.refresh_from_db(fields=["last_revision"])
    job = next_job(environment, pods, is_read=is_read)
    helper = next((pod for pod in pods if job and pod.ref == job.ref and not pod.terminating_since), None)
    if helper is None:
        return
    if helper.phase == Phase.SUCCEEDED:
        _record_success(environment, helper)
    elif pod_actions.has_failed(helper):
        record_failure(environment, helper.ref, helper.explain(), pod_actions.last_words(helper), actor)
        if helper.ref.role in ("prune", "remove"):
            pod_actions.retry_cleaning(helper)
    elif helper.in_trouble and environment.state == State.STARTING and helper.explain() != environment.reason:
        environment.amend(reason=helper.explain())


def record_failure(environment: Environment, job: PodRef, cause: str, logs: str, actor: str) -> None:
    if job.role in ("prune", "remove"):
        log.warning("Cannot %s the files of %s: %s %s", job.role, environment.pk, cause, logs)
        return
    if update := environment.receiving:
        updates.fail(environment, update, f"The copy failed. {cause}. {logs}", actor)
    if job.role == "seed" and environment.state == State.STARTING:
        environment.move(
            Environment.fail, reason=f"Its workspace cannot be made. {cause}", actor=actor, last_logs=logs
        )


def _record_success(environment: Environment, helper: Pod) -> None:
    job = helper.ref
    match job.role:
        case "seed":
            environment.amend(Q(revision=0), revision=FIRST_REVISION)
            snapshots.let_go(environment.pk)
        case "prune":
            environment.amend(Q(pruned_revision__lt=job.generation), pruned_revision=job.generation)
        case "remove":
            current.workloads().release(PodRef(environment.owner))
            snapshots.let_go(environment.pk)
            environment.amend(Q(last_revision=job.generation), revision=0, pruned_revision=job.generation)
        case _:  # It serves calls until it is deleted, so something has stopped it. Another takes over.
            pod_actions.remove(helper)
