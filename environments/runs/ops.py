"""Retention and restore for runs."""

from django.db.models import Exists, OuterRef, Q

from environments.runs import output, queue
from environments.runs.models import UNFINISHED, Run, RunOutputTotal
from kimo.core.scheduling.deadlines import due_soon
from kimo.ops.restore import Restore
from kimo.ops.retention import IsOld, Rule, delete_all
from projects.models import Project


def runs_rule(is_old: IsOld) -> Rule:
    """Return a retention rule that deletes old runs, with their output, if they also match `is_old`."""
    return Rule(Run, lambda cutoff: Q(is_old(cutoff), created_at__lt=cutoff), before_delete=output.delete)


def without_runs(is_old: IsOld) -> IsOld:
    """Return the retention condition `is_old`, narrowed to workloads that have no runs left."""
    return lambda cutoff: Q(is_old(cutoff), ~Exists(Run.objects.filter(target_id=OuterRef("pk"))))


def after_restore(restore: Restore) -> None:
    """Cancel the runs that had not begun when the backup was made, so that none runs twice."""
    detail = "Kimo was restored from a backup, and this may have run since that was made"
    outcome = {"reason": "session_ended", "detail": detail, "actor": restore.actor}
    for run in Run.objects.filter(UNFINISHED, Q(state=Run.State.QUEUED) | ~Q(sealed_input="")):
        queue.end(run, Run.cancel, **outcome, due_at=due_soon())


def purge_project(project: Project, actor: str) -> bool:
    """Delete the total of the project's output once its runs are gone, and return True."""
    RunOutputTotal.objects.filter(project=project).delete()
    return True


def purge_runs(project: Project, kind: str) -> bool:
    """Delete the runs of the project's ended workloads of that kind, and return whether none is left."""
    return delete_all(
        Run, output.delete, organization=project.organization_id, project=project, target_kind=kind
    )
