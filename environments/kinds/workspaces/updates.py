"""The transitions of an update. Each holds its environment's row, so that the two change together.

An update sends the new files while the app runs, stops the app, makes a new revision of the workspace, and
only then switches the environment to that. Until the switch, a failure leaves everything as it was.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from django.db import transaction
from django.db.models import Q

from environments.guest.answers import Applied
from environments.kinds.workspaces import saving, timers
from environments.kinds.workspaces.models import UNKNOWN_FILES, Environment, Update, Version, environments
from environments.snapshots import lifecycle as snapshots
from environments.snapshots.models import Snapshot
from kimo.core import crypto
from kimo.core.db.ids import new_id
from kimo.core.db.state_machine import Columns
from kimo.core.errors import InvalidTransition
from kimo.core.scheduling.deadlines import due_soon
from projects.models import project_admits

State, Cause, Step = Environment.State, Update.Cause, Update.Step
Variables = dict[str, dict[str, str] | None]
"""An environment's `env` and `secret_env`."""


def hold(environment: Environment) -> None:
    """Hold the environment's row until the transaction ends, and read it again."""
    # In two steps, since a row that is joined is not read again after the wait for the lock.
    list(Environment.objects.select_for_update(no_key=True).filter(pk=environment.pk).values("pk"))
    environment.refresh_from_db(from_queryset=environments())


@contextmanager
def holding(environment: Environment) -> Iterator[None]:
    """Make the block a transaction that holds the environment's row."""
    with transaction.atomic():
        hold(environment)
        yield


def begin(
    environment: Environment, *, reason: str, actor: str, variables: Variables | None = None, **columns: Any
) -> Update:
    """With the row held, create the environment's next update. It supersedes one that awaits the app."""
    if environment.state == State.DELETED:
        raise InvalidTransition("This environment has been deleted.")
    if environment.receiving:
        raise InvalidTransition(f"The files of {environment} are being updated. Wait for that to end.")
    if (earlier := environment.last_update) and earlier.is_transitional:
        earlier.transition_to(Update.fail, reason="Another update began before it was ready", actor=actor)
        if earlier.replace and columns.get("replace") and earlier.cause == columns["cause"] == Cause.DEPLOY:
            columns["undo_snapshot_id"] = earlier.undo_snapshot_id  # The last files that are known to work.
    update = Update(id=new_id(Update.id_prefix), target=environment, **columns)
    update.revision = environment.last_revision + 1
    update.sealed_variables = crypto.seal(variables, update.pk) if variables else ""
    update.save_new(reason=reason, actor=actor)
    publication = {"publication": update} if update.cause == Cause.PUBLISH else {}
    environment.update_if_current(
        last_revision=update.revision, last_update=update, due_at=due_soon(), **publication
    )
    environment.enqueue_reconcile()
    return update


def has_files_to_send(update: Update) -> bool:
    """Return whether the new files are there, which those of a publish are only after a while."""
    source = snapshots.find(update.snapshot_id)
    return not (source and source.is_transitional)


def stop_app(environment: Environment, update: Update, actor: str) -> None:
    """Now that the new files are there, have everything that could write to the workspace stopped."""
    with holding(environment):
        if not (environment.receiving == update and update.update_if_current(step=Step.STOP)):
            return
        environment.update_if_current(files_contact=None, due_at=due_soon())
        if environment.state == State.STARTING:
            environment.update_if_current(**environment.next_generation(), reason=update.reason)
        elif environment.state == State.ACTIVE and not environment.transition_to(
            Environment.restart, project_admits(), reason=update.reason, actor=actor
        ):
            environment.project.refresh_from_db()
            environment.transition_to(
                Environment.suspend, reason=environment.project.halt or update.reason, actor=actor
            )
        environment.enqueue_reconcile()


def commit(environment: Environment, update: Update, applied: Applied, actor: str) -> None:
    """Switch the environment to the update's revision, with its template and its variables."""
    with holding(environment):
        if environment.receiving != update or environment.state == State.DELETED:
            return
        if saving.awaiting_capture(environment):  # Such a snapshot is labelled with the version before.
            return
        outcome: Columns = {"conflicts": applied.conflicts, "conflict_count": applied.conflict_count}
        columns = {"revision": update.revision, "due_at": due_soon(), **_version_columns(environment, update)}
        columns |= _variable_columns(environment, update)
        environment.update_if_current(
            **columns | (environment.next_generation() if environment.needs_pod else {})
        )
        environment.last_update = update
        if update.starts_app and wake(environment, update.reason, actor):
            update.transition_to(Update.start, reason=update.reason, actor=actor, **outcome)
        else:
            update.transition_to(Update.finish, reason=_done(update), actor=actor, **outcome)
            if environment.state == State.FAILED and update.cause == Cause.RESTORE:
                wake(environment, update.reason, actor)
        release_unused_snapshots(environment)
        environment.enqueue_reconcile()


def wake(environment: Environment, reason: str, actor: str) -> bool:
    """Start the environment if it has no pod, and return whether it now runs or is starting."""
    if not environment.needs_pod:
        transition = Environment.retry if environment.state == State.FAILED else Environment.wake
        environment.transition_to(transition, project_admits(), reason=reason, actor=actor)
    if environment.needs_pod:
        timers.start(environment)
    return environment.needs_pod


def finish(environment: Environment, update: Update, actor: str, note: str = "") -> None:
    """Record that the update's wait for the app is over."""
    with holding(environment):
        if (latest := environment.last_update) and latest == update and latest.state == Update.State.STARTING:
            latest.transition_to(Update.finish, reason=_done(latest) + note, actor=actor)
            environment.update_if_current(due_at=due_soon())  # This wakes whoever waits for the environment.
            release_unused_snapshots(environment)


def fail(environment: Environment, update: Update, reason: str, actor: str, last_logs: str = "") -> None:
    """Fail the update. A deploy whose app did not become ready is followed by a rollback."""
    with holding(environment):
        if (latest := environment.last_update) != update or not latest or latest.state != update.state:
            return
        way_back = _way_back(environment, latest)
        reason = reason.rstrip(". \n")
        latest.transition_to(Update.fail, reason=reason, actor=actor, last_logs=last_logs)
        # Or each start would try the same version again.
        is_given_up = latest.cause == Cause.TEMPLATE and environment.template_id == latest.template_id
        environment.update_if_current(
            due_at=due_soon(), **{"template_id": environment.started_template_id} if is_given_up else {}
        )
        if way_back:
            begin(environment, reason=f"Going back after a failed deploy. {reason}", actor=actor, **way_back)
        release_unused_snapshots(environment)
        environment.enqueue_reconcile()


def variables_with(environment: Environment, added: Variables) -> Variables:
    """Return the environment's variables with these on top, and its secrets in the clear."""
    present: Variables = {"env": environment.env, "secret_env": environment.secret_env}
    return present | {name: (present[name] or {}) | more for name, more in added.items() if more}


def _good_variables(environment: Environment) -> Variables | None:
    """Return the variables to go back to, if a deploy has changed them since it last became ready."""
    sealed = environment.sealed_good_variables
    return crypto.unseal(sealed, environment.pk) if sealed else None


def usable_versions(environment: Environment) -> list[Version]:
    """Return the versions with which it has become ready and whose files are still there, newest first."""
    versions = [Version(*each) for each in reversed(environment.good_versions)]
    kept = Snapshot.objects.filter(pk__in=[each.snapshot_id for each in versions])
    usable = {"", *(snapshot.pk for snapshot in kept if snapshot.is_usable)}
    return [version for version in versions if version.snapshot_id in usable]


def release_unused_snapshots(environment: Environment) -> None:
    """Let go of what was published to the environment, unless it has that now or could go back to it."""
    used = {
        environment.delivered_snapshot_id,
        *(Version(*each).snapshot_id for each in environment.good_versions),
    }
    used |= {environment.receiving.snapshot_id} if environment.receiving else set()
    snapshots.release(
        Q(target_id=environment.pk) & ~Q(pk__in=used if environment.state != State.DELETED else ())
    )


def _version_columns(environment: Environment, update: Update) -> Columns:
    """Return the columns that say what the environment has, once it has the update's files."""
    delivered_id = update.snapshot_id
    if not update.is_delivery:
        restored = snapshots.find(update.snapshot_id)
        delivered_id = restored.delivered_snapshot_id if restored and update.template_id else UNKNOWN_FILES
    columns: Columns = {"delivered_snapshot_id": delivered_id, "manifest_id": update.pk}
    if update.template_id:
        columns["started_template_id"] = update.template_id
        # A version that was asked for during the update is still to come.
        columns |= {} if update.cause == Cause.TEMPLATE else {"template_id": update.template_id}
    elif update.cause == Cause.PUBLISH:  # A move that came after it would take the published files away.
        columns["started_template_id"] = environment.template_id
    reached, versions = [update.template_id, delivered_id], environment.good_versions
    if update.cause == Cause.ROLLBACK and reached in versions:  # The next rollback goes further back.
        columns["good_versions"] = versions[: versions.index(reached) + 1]
    return columns


def _variable_columns(environment: Environment, update: Update) -> Columns:
    """Return the columns that add a deploy's variables, or that go back to those from before a failed one."""
    good = _good_variables(environment)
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


def _way_back(environment: Environment, update: Update) -> dict[str, Any] | None:
    """Return the columns of the update that undoes a deploy which was applied, if anything can."""
    if (update.cause, update.state) != (
        Cause.DEPLOY,
        Update.State.STARTING,
    ) or environment.state == State.DELETED:
        return None
    if update.replace and (undo := snapshots.find(update.undo_snapshot_id)):
        restore = {"cause": Cause.RESTORE, "snapshot_id": undo.pk, "replace": True}
        return {**restore, "template_id": undo.template_id}
    good = next(iter(usable_versions(environment)), None)
    if good is None or (good == environment.version and not environment.sealed_good_variables):
        return None
    return {"cause": Cause.ROLLBACK, **good._asdict()}


def _done(update: Update) -> str:
    if update.cause == Cause.PUBLISH:
        return f"Published from {update.source}"
    if update.cause == Cause.RESTORE:
        return f"Restored from {update.snapshot_id}"
    verb = {Cause.DEPLOY.value: "Deployed", Cause.ROLLBACK.value: "Rolled back to"}.get(
        update.cause, "Moved to"
    )
    return f"{verb} {update.template}"
