"""Work on an environment's workspace: seed, copy, prune and remove, one helper pod at a time."""

import logging
from collections.abc import Sequence
from datetime import timedelta

from django.db import transaction
from django.db.models import F, Q
from django.utils import timezone

from environments.catalog.pods import seed_job
from environments.control import pods as pod_steps
from environments.runtime import current
from environments.runtime.pod import Phase, Pod
from environments.runtime.spec import MAIN, PodRef, PodSpec
from environments.runtime.storage import FIRST_REVISION, workspace
from environments.workspaces.models import Environment, Publication
from kimo.core.deadlines import soon
from projects.models import project_admits

COPY_DEADLINE = timedelta(minutes=30)
# A kubelet makes the folder that a pod mounts, so no removal from before a late pod may count.
REMOVE_AGAIN = {"revision": FIRST_REVISION, "last_revision": F("last_revision") + 1}
State = Environment.State

log = logging.getLogger(__name__)


def next_job(environment: Environment, pods: Sequence[Pod]) -> PodSpec | None:
    storage, owner = current.storage(), environment.owner
    if environment.state == State.DELETED:
        is_unused = all(pod.ref.role == "remove" for pod in pods)
        return (
            storage.remove(owner, environment.last_revision) if environment.revision and is_unused else None
        )
    if not environment.revision:
        is_needed = environment.needs_pod or environment.receiving
        return seed_job(environment.started_template, owner) if is_needed else None
    if environment.receiving and (publication := environment.publication):
        source = workspace(publication.source_id, publication.source_revision)
        return storage.copy(owner, publication.revision, source)
    in_use = PodRef(owner, MAIN, environment.generation) if environment.needs_pod else None
    if has_leftovers(environment) and all(pod.ref == in_use or pod.ref.role == "prune" for pod in pods):
        return storage.prune(owner, keep=environment.revision, up_to=environment.last_revision)
    return None


def has_leftovers(environment: Environment) -> bool:
    if environment.state == State.DELETED:
        return environment.revision > 0
    return environment.revision > 0 and environment.pruned_revision < environment.last_revision


def record_outcome(environment: Environment, pods: Sequence[Pod], actor: str) -> None:
    """If the current job has ended, write down what that means."""
    for pod in pods:
        if pod.ref.role == "copy" and pod.ref.generation <= environment.pruned_revision:
            environment.amend(pruned_revision=pod.ref.generation - 1)  # It was made late.
    if environment.state == State.DELETED:
        _fail_publication(environment, "The environment was deleted", actor)
        if any(pod.ref.role != "remove" for pod in pods):
            environment.amend(**REMOVE_AGAIN)
            environment.refresh_from_db(fields=["last_revision"])
    elif environment.publication and timezone.now() - environment.publication.created_at > COPY_DEADLINE:
        _fail_publication(environment, "The copy did not finish in time", actor)
    job = next_job(environment, pods)
    helper = next((pod for pod in pods if job and pod.ref == job.ref and not pod.terminating_since), None)
    if helper is None:
        return
    if helper.phase == Phase.SUCCEEDED:
        _record_success(environment, helper.ref, actor)
    elif pod_steps.has_failed(helper):
        record_failure(environment, helper.ref, helper.explain(), pod_steps.last_words(helper), actor)
        if helper.ref.role in ("prune", "remove"):
            pod_steps.retry_cleaning(helper)
    elif helper.in_trouble and environment.state == State.STARTING and helper.explain() != environment.reason:
        environment.amend(reason=helper.explain())


def record_failure(environment: Environment, job: PodRef, cause: str, logs: str, actor: str) -> None:
    if job.role in ("prune", "remove"):
        log.warning("Cannot %s the files of %s: %s %s", job.role, environment.pk, cause, logs)
        return
    if environment.receiving and (publication := environment.publication):
        reason = _loss_of_source(publication) or f"The copy failed. {cause}. {logs}".strip()
        _fail_publication(environment, reason, actor)
    if job.role == "seed" and environment.state == State.STARTING:
        environment.move(
            Environment.fail, reason=f"Its workspace cannot be made. {cause}", actor=actor, last_logs=logs
        )


def _record_success(environment: Environment, job: PodRef, actor: str) -> None:
    match job.role:
        case "seed":
            environment.amend(Q(revision=0), revision=FIRST_REVISION)
        case "copy":
            _finish_publication(environment, actor)
        case "prune":
            _remove_sources_again(environment, job.generation)
            environment.amend(Q(pruned_revision__lt=job.generation), pruned_revision=job.generation)
        case "remove":
            current.workloads().release(PodRef(environment.owner))
            _remove_sources_again(environment, job.generation)
            environment.amend(Q(last_revision=job.generation), revision=0, pruned_revision=job.generation)


def _remove_sources_again(target: Environment, up_to: int) -> None:
    """Its copies up to this revision are over. One may have mounted a source that was already removed."""
    copies = target.publications.filter(revision__gt=target.pruned_revision, revision__lte=up_to)
    sources = Environment.objects.filter(state=State.DELETED, pk__in=copies.values("source"))
    sources.update(**REMOVE_AGAIN, due_at=timezone.now())


def _loss_of_source(publication: Publication) -> str:
    """Files are only ever removed after one of these facts has been committed."""
    publication.source = source = Environment.objects.get(pk=publication.source_id)
    is_lost = source.state == State.DELETED or source.revision != publication.source_revision
    return f"{source} was deleted or replaced during the copy" if is_lost else ""


def _finish_publication(environment: Environment, actor: str) -> None:
    publication = environment.publication
    assert publication
    if loss := _loss_of_source(publication):
        _fail_publication(environment, loss, actor)
        return
    reason = f"Published from {publication.source}"
    with transaction.atomic():
        # This write also holds the row, so the state cannot change under the next two.
        if not environment.amend(Q(publication=publication), due_at=soon()):
            return
        if not publication.move(Publication.finish, reason=reason, actor=actor):
            return
        environment.amend(revision=publication.revision)
        if environment.state == State.STARTING:
            environment.amend(**environment.next_generation())
        elif environment.state == State.ACTIVE and not environment.move(
            Environment.restart, project_admits(), reason=reason, actor=actor
        ):
            environment.project.refresh_from_db()
            environment.move(Environment.suspend, reason=environment.project.halt or reason, actor=actor)


def _fail_publication(environment: Environment, reason: str, actor: str) -> None:
    if environment.receiving and (publication := environment.publication):
        with transaction.atomic():
            environment.amend(due_at=soon())  # Wakes whoever waits for the environment.
            publication.move(Publication.fail, reason=reason, actor=actor)
