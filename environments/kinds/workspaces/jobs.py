"""Chooses the helper pod that seeds, updates, prunes or removes a workspace, and records its outcome."""

import logging
from collections.abc import Sequence

from django.db.models import F, Q

from environments.catalog.pods import seed_pod_spec
from environments.controller import helper_pods, pod_actions
from environments.controller.helper_pods import HelperResult
from environments.kinds.workspaces import updates
from environments.kinds.workspaces.models import Environment
from environments.kinds.workspaces.pods import updater_spec
from environments.runtime import current
from environments.runtime.pod import Pod
from environments.runtime.spec import FILE_SERVER, UPDATER, PodRef, PodSpec
from environments.runtime.storage import FIRST_REVISION
from environments.snapshots import lifecycle as snapshots

State = Environment.State

log = logging.getLogger(__name__)


def next_job(environment: Environment, pods: Sequence[Pod], *, has_capture: bool = False) -> PodSpec | None:
    """Return the spec of the helper pod that should seed, update, prune or remove the workspace, or None.

    `has_capture` means that a snapshot has yet to read the workspace, which postpones its removal.
    """
    storage, owner = current.storage(), environment.owner
    if environment.state == State.DELETED:
        if has_capture or any(pod.ref.role != "remove" for pod in pods):
            return None
        return storage.remove(owner, environment.last_revision) if environment.revision else None
    if not environment.revision:
        is_needed = environment.needs_pod or environment.copying_update
        return (
            seed_pod_spec(environment.started_template, owner, environment.snapshot_id) if is_needed else None
        )
    if update := environment.copying_update:
        return updater_spec(environment, update) if updates.has_files_to_send(update) else None
    in_use = [PodRef(owner, FILE_SERVER, environment.revision)]
    if environment.needs_pod:
        in_use.append(environment.ref)
    if needs_cleanup(environment) and all(pod.ref in in_use or pod.ref.role == "prune" for pod in pods):
        return storage.prune(owner, keep=environment.revision, up_to=environment.last_revision)
    return None


def needs_cleanup(environment: Environment) -> bool:
    """Return whether old revisions, or a deleted environment's whole workspace, are still on the volume."""
    if environment.state == State.DELETED:
        return environment.revision > 0
    return environment.revision > 0 and environment.pruned_revision < environment.last_revision


def record_outcome(
    environment: Environment, pods: Sequence[Pod], actor: str, *, has_capture: bool = False
) -> None:
    """Record on the environment's row whether its current helper pod has succeeded, failed or is blocked."""
    for pod in pods:
        if pod.ref.role == UPDATER and pod.ref.generation <= environment.pruned_revision:
            environment.update_if_current(pruned_revision=pod.ref.generation - 1)  # Prune its revision again.
    is_deleted = environment.state == State.DELETED
    if is_deleted and not has_capture and any(pod.ref.role != "remove" for pod in pods):
        # A kubelet creates the folder that a pod mounts, so an earlier removal must not count.
        environment.update_if_current(revision=FIRST_REVISION, last_revision=F("last_revision") + 1)
        environment.refresh_from_db(fields=["last_revision"])
    job = next_job(environment, pods, has_capture=has_capture)
    job_pod = pod_actions.find(pods, job.ref) if job else None
    if job_pod is None:
        return
    if (helper := helper_pods.check(job_pod)).succeeded:
        _record_success(environment, job_pod)
    elif helper.failed:
        record_failure(environment, job_pod.ref, helper, actor)
    elif helper.is_blocked and environment.state == State.STARTING and helper.reason != environment.reason:
        environment.update_if_current(reason=helper.reason)


def record_failure(environment: Environment, job: PodRef, helper: HelperResult, actor: str) -> None:
    """Fail the update or the start that needed the helper. A failed clean-up is only logged, and retried."""
    if job.role in ("prune", "remove"):
        log.warning("Cannot %s the files of %s: %s", job.role, environment.pk, helper.message)
        return
    if update := environment.copying_update:
        updates.fail(environment, update, f"The copy failed. {helper.reason}. {helper.logs}", actor)
    if job.role == "seed" and environment.state == State.STARTING:
        reason = f"Its workspace cannot be made. {helper.reason}"
        environment.transition_to(Environment.fail, reason=reason, actor=actor, last_logs=helper.logs)


def _record_success(environment: Environment, helper: Pod) -> None:
    """Record that the helper pod has seeded, pruned or removed the workspace."""
    revision = helper.ref.generation
    match helper.ref.role:
        case "seed":
            environment.update_if_current(Q(revision=0), revision=FIRST_REVISION)
            snapshots.remove_hold(environment.pk)
        case "prune":
            environment.update_if_current(Q(pruned_revision__lt=revision), pruned_revision=revision)
        case "remove":
            current.workloads().release(PodRef(environment.owner))
            snapshots.remove_hold(environment.pk)
            environment.update_if_current(Q(last_revision=revision), revision=0, pruned_revision=revision)
        case _:  # An updater never exits by itself, so something has stopped it. A new one replaces it.
            pod_actions.delete(helper)
