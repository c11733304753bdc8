"""The part of an environment's reconcile that advances its update from one step to the next."""

from collections.abc import Sequence
from datetime import timedelta

from django.db import transaction
from django.db.models import Q
from django.utils import timezone

from environments.controller import pod_actions
from environments.controller.pod_actions import CRASH_LOOP_LIMIT
from environments.kinds.workspaces import snapshotting, updates
from environments.kinds.workspaces.models import Environment, Update
from environments.runtime.pod import Pod
from environments.runtime.spec import FILE_SERVER, MAIN, UPDATER
from environments.snapshots import lifecycle as snapshots
from environments.snapshots.models import Snapshot
from environments.workloads.logs import last_log_lines
from kimo.core.scheduling.controllers import enqueue_reconcile

UPDATE_TIMEOUT = timedelta(minutes=30)
# An app with no service to wait for has no reason to crash this often.
MAX_RESTARTS = 2
State, Cause, Step = Environment.State, Update.Cause, Update.Step


def advance(environment: Environment, pods: Sequence[Pod], actor: str) -> None:
    """Take the next step of the environment's update, or begin the one that a new template needs."""
    update = environment.last_update
    if environment.is_blocked_by_update and environment.revision and not environment.copying_update:
        _move_to_template(environment, actor)
    elif not (update and update.is_transitional):
        return
    elif environment.state == State.DELETED:
        updates.fail(environment, update, "The environment was deleted", actor)
    elif update.state == Update.State.STARTING:
        _check_app(environment, update, pods, actor)
    elif timezone.now() - update.created_at > UPDATE_TIMEOUT:
        updates.fail(environment, update, "The copy did not finish in time", actor)
    elif update.step == Step.STAGE and (problem := _problem_with_files(update)):
        updates.fail(environment, update, problem, actor)
    else:
        if update.step == Step.STOP and all(pod.ref.role not in (MAIN, FILE_SERVER) for pod in pods):
            _snapshot_before_apply(environment, update, actor)
        is_updater_up = any(pod.ref.role == UPDATER and pod.is_running for pod in pods)
        if is_updater_up and update.step != Step.STOP and environment.copying_update:
            enqueue_reconcile("update", update.pk)


def _move_to_template(environment: Environment, actor: str) -> None:
    """Switch to the newly chosen template: at once if its files are the same, otherwise by an update."""
    with updates.locked(environment):
        template = environment.template
        if environment.copying_update or not environment.is_blocked_by_update:
            return
        if template.has_same_files_as(environment.started_template):
            environment.update_if_current(started_template=template, **environment.next_generation())
        else:
            reason = f"Moving to {template}"
            updates.begin(environment, reason=reason, actor=actor, cause=Cause.TEMPLATE, template=template)


def _problem_with_files(update: Update) -> str:
    """Return why the update's new files will never be available, or "" if there is no such problem."""
    source = snapshots.find(update.snapshot_id)
    if source and source.state == Snapshot.State.ERROR:
        return f"The snapshot of {update.source or 'its files'} failed. {source.reason}"
    is_deleted = source and source.state in (Snapshot.State.DELETING, Snapshot.State.DELETED)
    is_gone = is_deleted if source else update.snapshot_id or not update.template_id
    return "Its files are no longer kept" if is_gone else ""


def _snapshot_before_apply(environment: Environment, update: Update, actor: str) -> None:
    """Move a stopped update on to APPLY, after an undo snapshot if the update could remove files."""
    needs_snapshot = update.replace or update.snapshot_id or environment.delivered_snapshot_id
    if needs_snapshot and not update.undo_snapshot_id:
        with transaction.atomic():
            reason = f"Before {update.pk}"
            undo = snapshotting.begin(environment, Snapshot.Trigger.UPDATE, reason=reason, actor=actor)
            if not update.update_if_current(Q(undo_snapshot_id=""), undo_snapshot_id=undo.pk):
                transaction.set_rollback(True)
    elif (saved := snapshots.find(update.undo_snapshot_id)) and saved.state == Snapshot.State.ERROR:
        reason = f"Its present files could not be saved first. {saved.reason}"
        updates.fail(environment, update, reason, actor)
    elif not (saved and saved.is_transitional) and not snapshotting.awaiting_capture(environment):
        update.update_if_current(Q(undo_snapshot_id=update.undo_snapshot_id), step=Step.APPLY)


def _check_app(environment: Environment, update: Update, pods: Sequence[Pod], actor: str) -> None:
    """Finish the update if the app is ready or suspended, and fail it if the app will not become ready."""
    pod = pod_actions.find(pods, environment.ref)
    if environment.state == State.ACTIVE:
        updates.finish(environment, update, actor)
    elif environment.state == State.SUSPENDED:
        updates.finish(environment, update, actor, ". It was suspended before it became ready")
    elif problem := _problem_with_app(environment, update, pod):
        logs = last_log_lines(environment, pod) or environment.last_logs
        reason = f"{environment.started_template} did not become ready. {problem}"
        updates.fail(environment, update, reason, actor, logs)


def _problem_with_app(environment: Environment, update: Update, pod: Pod | None) -> str:
    """Return why the updated app counts as failed, or "" while it may still become ready."""
    now = timezone.now()
    if environment.state == State.FAILED:
        return environment.reason
    if pod is None or pod.serving or pod.terminating_since:
        return environment.reason if now - update.changed_at > UPDATE_TIMEOUT else ""
    has_crashed_often = pod.restarts >= MAX_RESTARTS and not pod.services
    keeps_crashing = pod.crash_looping and (has_crashed_often or now - update.changed_at > CRASH_LOOP_LIMIT)
    is_late = now - pod.created_at > pod_actions.start_timeout()
    return pod.describe_status() if keeps_crashing or is_late else ""
