"""The transitions of an update. Each locks its environment's row, so that the two change together.

An update sends the new files while the app runs, stops the app, makes a new revision of the workspace, and
only then switches the environment to that. Until the switch, a failure leaves everything as it was.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from django.db import transaction
from django.db.models import Q

from environments.guest.replies import ApplyReply
from environments.kinds.workspaces import snapshotting, timers
from environments.kinds.workspaces.models import UNKNOWN_FILES, Environment, Update, Version, environments
from environments.snapshots import lifecycle as snapshots
from environments.snapshots.models import Snapshot
from kimo.core import crypto
from kimo.core.db.ids import new_id
from kimo.core.db.state_machine import Columns
from kimo.core.errors import InvalidTransition
from kimo.core.scheduling.deadlines import due_soon
from projects import quotas
from projects.models import project_is_not_halted

State, Cause, Step = Environment.State, Update.Cause, Update.Step
Variables = dict[str, dict[str, str] | None]
"""An environment's `env` and `secret_env`."""


def lock(environment: Environment) -> None:
    """Lock the environment's row until the transaction ends, and reload the object."""
    # These are two queries, because PostgreSQL does not read joined rows again after waiting for a lock.
    list(Environment.objects.select_for_update(no_key=True).filter(pk=environment.pk).values("pk"))
    environment.refresh_from_db(from_queryset=environments())


@contextmanager
def locked(environment: Environment) -> Iterator[None]:
    """Run the block in a transaction, with the environment's row locked and the object reloaded."""
    with transaction.atomic():
        lock(environment)
        yield


def begin(
    environment: Environment, *, reason: str, actor: str, variables: Variables | None = None, **columns: Any
) -> Update:
    """Create and return the environment's next update. The caller must have locked the environment's row.

    An earlier update that waits for the app is failed. One that is still copying raises InvalidTransition.
    """
    environment.check_not_deleted()
    if environment.copying_update:
        raise InvalidTransition(f"The files of {environment} are being updated. Wait for that to end.")
    if (earlier := environment.last_update) and earlier.is_transitional:
        earlier.transition_to(Update.fail, reason="Another update began before it was ready", actor=actor)
        if earlier.replace and columns.get("replace") and earlier.cause == columns["cause"] == Cause.DEPLOY:
            columns["undo_snapshot_id"] = earlier.undo_snapshot_id  # The last files that are known to work.
    update = Update(id=new_id(Update.id_prefix), target=environment, **columns)
    update.revision = environment.last_revision + 1
    update.sealed_variables = crypto.seal(variables, update.pk) if variables else ""
    update.save_new(reason=reason, actor=actor)
    links = {"last_update": update} | ({"publication": update} if update.cause == Cause.PUBLISH else {})
    environment.update_and_mark_due(last_revision=update.revision, **links)
    environment.enqueue_reconcile()
    return update


def has_files_to_send(update: Update) -> bool:
    """Return whether the update's files can be sent, which they cannot while its snapshot is being taken."""
    source = snapshots.find(update.snapshot_id)
    return not (source and source.is_transitional)


def stop_app(environment: Environment, update: Update, actor: str) -> None:
    """Move a staged update to its STOP step, and have the app and the file server stopped."""
    with locked(environment):
        if not (environment.copying_update == update and update.update_if_current(step=Step.STOP)):
            return
        environment.update_and_mark_due(files_contact=None)
        if environment.state == State.STARTING:
            environment.update_if_current(**environment.next_generation(), reason=update.reason)
        elif environment.state == State.ACTIVE and not environment.transition_to(
            Environment.restart, project_is_not_halted(), reason=update.reason, actor=actor
        ):
            environment.project.refresh_from_db()
            reason = environment.project.halt_reason or update.reason
            environment.transition_to(Environment.suspend, reason=reason, actor=actor)
        environment.enqueue_reconcile()


def commit(environment: Environment, update: Update, applied: ApplyReply, actor: str) -> None:
    """Switch the environment to the update's revision, template and variables, and advance the update.

    Does nothing if the update is no longer copying, the environment is deleted, or a snapshot awaits capture.
    """
    with locked(environment):
        if environment.copying_update != update or environment.state == State.DELETED:
            return
        if snapshotting.awaiting_capture(environment):  # That snapshot is labelled with the old version.
            return
        outcome: Columns = {"conflicts": applied.conflicts, "conflict_count": applied.conflict_count}
        columns = {"revision": update.revision, "due_at": due_soon(), **_version_columns(environment, update)}
        columns |= _variable_columns(environment, update)
        if update.starts_app or environment.state != State.FAILED:
            columns["problem"] = ""  # It was about the files that have now been replaced.
        if environment.needs_pod:
            columns |= environment.next_generation()
        environment.update_if_current(**columns)
        environment.last_update = update
        if update.starts_app and wake(environment, update.reason, actor):
            update.transition_to(Update.start, reason=update.reason, actor=actor, **outcome)
        else:
            update.transition_to(Update.finish, reason=_success_reason(update), actor=actor, **outcome)
            if environment.state == State.FAILED and update.cause == Cause.RESTORE:
                wake(environment, update.reason, actor)
        release_unused_snapshots(environment)
        environment.enqueue_reconcile()


def wake(environment: Environment, reason: str, actor: str) -> bool:
    """Start the environment if it has no pod and its quota allows. Returns whether it runs or starts."""
    if not environment.needs_pod:
        transition = Environment.retry if environment.state == State.FAILED else Environment.wake
        try:
            with transaction.atomic():
                if environment.transition_to(transition, project_is_not_halted(), reason=reason, actor=actor):
                    quotas.enforce(environment.organization_id, environment.project_id)
        except quotas.OverQuota as error:
            lock(environment)
            environment.update_if_current(reason=error.message.rstrip("."))
    if environment.needs_pod:
        timers.start(environment)
    return environment.needs_pod


def finish(environment: Environment, update: Update, actor: str, reason_suffix: str = "") -> None:
    """Mark the update done, if it is still the environment's latest and is waiting for the app."""
    with locked(environment):
        if (latest := environment.last_update) and latest == update and latest.state == Update.State.STARTING:
            latest.transition_to(Update.finish, reason=_success_reason(latest) + reason_suffix, actor=actor)
            environment.update_and_mark_due()  # The write notifies requests that wait.
            release_unused_snapshots(environment)


def fail(environment: Environment, update: Update, reason: str, actor: str, last_logs: str = "") -> None:
    """Fail the update, unless its state has changed. If it is an applied deploy, begin to undo it."""
    with locked(environment):
        if (latest := environment.last_update) != update or not latest or latest.state != update.state:
            return
        undo = _undo_columns(environment, latest)
        reason = reason.rstrip(". \n")
        latest.transition_to(Update.fail, reason=reason, actor=actor, last_logs=last_logs)
        columns: Columns = {}
        if latest.cause == Cause.TEMPLATE and environment.template_id == latest.template_id:
            columns["template_id"] = environment.started_template_id  # Or each start would try it again.
        environment.update_and_mark_due(**columns)
        if undo:
            begin(environment, reason=f"Going back after a failed deploy. {reason}", actor=actor, **undo)
        release_unused_snapshots(environment)
        environment.enqueue_reconcile()


def variables_with(environment: Environment, added: Variables) -> Variables:
    """Return the environment's `env` and decrypted `secret_env`, each with the `added` values on top."""
    present: Variables = {"env": environment.env, "secret_env": environment.secret_env}
    return present | {name: (present[name] or {}) | more for name, more in added.items() if more}


def usable_versions(environment: Environment) -> list[Version]:
    """Return the environment's versions that became ready and whose files still exist, newest first."""
    versions = [Version(*each) for each in reversed(environment.good_versions)]
    kept = Snapshot.objects.filter(pk__in=[each.snapshot_id for each in versions])
    usable = {"", *(snapshot.pk for snapshot in kept if snapshot.is_usable)}
    return [version for version in versions if version.snapshot_id in usable]


def release_unused_snapshots(environment: Environment) -> None:
    """Let the snapshots published to the environment expire, except those it uses or could roll back to."""
    used = {Version(*each).snapshot_id for each in [environment.version, *environment.good_versions]}
    if update := environment.copying_update:
        used.add(update.snapshot_id)
    kept = () if environment.state == State.DELETED else used
    snapshots.stop_keeping(Q(target_id=environment.pk) & ~Q(pk__in=kept))


def _version_columns(environment: Environment, update: Update) -> Columns:
    """Return the environment's template, manifest and delivery columns as they are after the update."""
    delivered_id = update.snapshot_id
    if not update.is_delivery:
        restored = snapshots.find(update.snapshot_id)
        delivered_id = restored.delivered_snapshot_id if restored and update.template_id else UNKNOWN_FILES
    columns: Columns = {"delivered_snapshot_id": delivered_id, "manifest_id": update.pk}
    if update.template_id:
        columns["started_template_id"] = update.template_id
        if update.cause != Cause.TEMPLATE:  # A template that was chosen during such a move is still to come.
            columns["template_id"] = update.template_id
    elif update.cause == Cause.PUBLISH:  # A later move to `template` would remove the published files.
        columns["started_template_id"] = environment.template_id
    reached, versions = [update.template_id, delivered_id], environment.good_versions
    if update.cause == Cause.ROLLBACK and reached in versions:  # The next rollback goes further back.
        columns["good_versions"] = versions[: versions.index(reached) + 1]
    return columns


def _variable_columns(environment: Environment, update: Update) -> Columns:
    """Return the columns that add a deploy's variables, or that restore those from before a failed deploy."""
    sealed_good = environment.sealed_good_variables
    good = crypto.unseal(sealed_good, environment.pk) if sealed_good else None
    if update.sealed_variables:
        variables = variables_with(environment, crypto.unseal(update.sealed_variables, update.pk))
        sealed_good = crypto.seal(good or variables_with(environment, {}), environment.pk)
    elif good and update.cause in (Cause.ROLLBACK, Cause.RESTORE):
        variables, sealed_good = good, ""
    else:
        return {}
    secrets = variables["secret_env"]
    # Once it has had secrets, an empty set must wipe those that its last pod was given.
    sealed = crypto.seal(secrets or {}, environment.pk) if secrets or environment.sealed_secret_env else ""
    return {"env": variables["env"], "sealed_secret_env": sealed, "sealed_good_variables": sealed_good}


def _undo_columns(environment: Environment, update: Update) -> Columns | None:
    """Return the columns of a restore or rollback that undoes an applied deploy, or None if there is none."""
    is_applied_deploy = update.cause == Cause.DEPLOY and update.state == Update.State.STARTING
    if not is_applied_deploy or environment.state == State.DELETED:
        return None
    if update.replace and (undo := snapshots.find(update.undo_snapshot_id)):
        restore = {"cause": Cause.RESTORE, "snapshot_id": undo.pk, "replace": True}
        return {**restore, "template_id": undo.template_id}
    good = next(iter(usable_versions(environment)), None)
    if good is None or (good == environment.version and not environment.sealed_good_variables):
        return None
    return {"cause": Cause.ROLLBACK, **good._asdict()}


def _success_reason(update: Update) -> str:
    """Return the reason shown for a finished update, such as "Deployed" and the template."""
    if update.cause == Cause.PUBLISH and update.source:
        return f"Published from {update.source.name_for_others}"
    if update.cause == Cause.RESTORE:
        return f"Restored from {update.snapshot_id}"
    verbs: dict[str, str] = {Cause.DEPLOY: "Deployed", Cause.ROLLBACK: "Rolled back to"}
    return f"{verbs.get(update.cause, 'Moved to')} {update.template}"
