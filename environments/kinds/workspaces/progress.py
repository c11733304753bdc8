"""The part of an environment's reconcile that takes its update from one step to the next."""

from collections.abc import Sequence
from datetime import timedelta

from django.conf import settings
from django.db import transaction
from django.db.models import Q
from django.utils import timezone

from environments.controller.pod_actions import CRASH_LOOP_LIMIT
from environments.kinds.workspaces import saving, updates
from environments.kinds.workspaces.models import Environment, Update
from environments.runtime.pod import Pod
from environments.runtime.spec import FILE_SERVER, MAIN, UPDATER
from environments.snapshots import lifecycle as snapshots
from environments.snapshots.models import Snapshot
from environments.workloads.logs import last_log_lines
from kimo.core.scheduling.controllers import enqueue_reconcile

DEADLINE = timedelta(minutes=30)
# An app with no service to wait for has no reason to crash this often.
MOST_RESTARTS = 2
State, Cause, Step = Environment.State, Update.Cause, Update.Step


def advance(environment: Environment, pods: Sequence[Pod], actor: str) -> None:
    """Take the next step of the environment's update, or begin the one that a new template needs."""
    update = environment.last_update
    if environment.is_held_for_update and environment.revision and not environment.receiving:
        _move_to_template(environment, actor)
    elif not (update and update.is_transitional):
        return
    elif environment.state == State.DELETED:
        updates.fail(environment, update, "The environment was deleted", actor)
    elif update.state == Update.State.STARTING:
        _await_app(
            environment, update, next((pod for pod in pods if pod.ref == environment.ref), None), actor
        )
    elif timezone.now() - update.created_at > DEADLINE:
        updates.fail(environment, update, "The copy did not finish in time", actor)
    elif update.step == Step.STAGE and (problem := _problem_with_files(update)):
        updates.fail(environment, update, problem, actor)
    else:
        if update.step == Step.STOP and all(pod.ref.role not in (MAIN, FILE_SERVER) for pod in pods):
            _save_target(environment, update, actor)
        is_updater_up = any(pod.ref.role == UPDATER and pod.is_running for pod in pods)
        if is_updater_up and update.step != Step.STOP and environment.receiving:
            enqueue_reconcile("update", update.pk)


def _move_to_template(environment: Environment, actor: str) -> None:
    with updates.holding(environment):
        template = environment.template
        if environment.receiving or not environment.is_held_for_update:
            return
        if template.has_files_of(environment.started_template):
            environment.update_if_current(started_template=template, **environment.next_generation())
        else:
            reason = f"Moving to {template}"
            updates.begin(environment, reason=reason, actor=actor, cause=Cause.TEMPLATE, template=template)


def _problem_with_files(update: Update) -> str:
    source = snapshots.find(update.snapshot_id)
    if source and source.state == Snapshot.State.ERROR:
        return f"The snapshot of {update.source or 'its files'} failed. {source.reason}"
    is_deleted = source and source.state in (Snapshot.State.DELETING, Snapshot.State.DELETED)
    is_gone = is_deleted if source else update.snapshot_id or not update.template_id
    return "Its files are no longer kept" if is_gone else ""


def _save_target(environment: Environment, update: Update, actor: str) -> None:
    """With the app stopped, go on once its files are in a snapshot, if the update could take any away."""
    needs_snapshot = update.replace or update.snapshot_id or environment.delivered_snapshot_id
    if needs_snapshot and not update.undo_snapshot_id:
        with transaction.atomic():
            undo = saving.begin(
                environment, Snapshot.Trigger.UPDATE, reason=f"Before {update.pk}", actor=actor
            )
            transaction.set_rollback(
                not update.update_if_current(Q(undo_snapshot_id=""), undo_snapshot_id=undo.pk)
            )
    elif (saved := snapshots.find(update.undo_snapshot_id)) and saved.state == Snapshot.State.ERROR:
        updates.fail(
            environment, update, f"Its present files could not be saved first. {saved.reason}", actor
        )
    elif not (saved and saved.is_transitional) and not saving.awaiting_capture(environment):
        update.update_if_current(Q(undo_snapshot_id=update.undo_snapshot_id), step=Step.APPLY)


def _await_app(environment: Environment, update: Update, pod: Pod | None, actor: str) -> None:
    """Finish the update when the app is ready, and fail it when that will not happen."""
    if environment.state == State.ACTIVE:
        updates.finish(environment, update, actor)
    elif environment.state == State.SUSPENDED:
        updates.finish(environment, update, actor, ". It was suspended before it became ready")
    elif problem := _problem_with_app(environment, update, pod):
        logs = last_log_lines(environment, pod) or environment.last_logs
        updates.fail(
            environment,
            update,
            f"{environment.started_template} did not become ready. {problem}",
            actor,
            logs,
        )


def _problem_with_app(environment: Environment, update: Update, pod: Pod | None) -> str:
    now = timezone.now()
    if environment.state == State.FAILED:
        return environment.reason
    if pod is None or pod.serving or pod.terminating_since:
        return environment.reason if now - update.changed_at > DEADLINE else ""
    has_crashed_often = pod.restarts >= MOST_RESTARTS and not pod.services
    keeps_crashing = pod.crash_looping and (has_crashed_often or now - update.changed_at > CRASH_LOOP_LIMIT)
    is_late = now - pod.created_at > timedelta(seconds=settings.START_DEADLINE_S)
    return pod.explain() if keeps_crashing or is_late else ""
