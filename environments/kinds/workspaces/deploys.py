"""What users can do to an environment's files as a whole: deploy, roll back, publish, snapshot, restore."""

from typing import Any

from django.db import transaction
from django.db.models import Q

from environments.kinds.workspaces import saving, updates
from environments.kinds.workspaces.lifecycle import resolve_template
from environments.kinds.workspaces.models import LIVE, Environment, Update, Version, environments
from environments.snapshots import lifecycle as snapshots
from environments.snapshots.models import Snapshot
from kimo.core.db.state_machine import Columns
from kimo.core.errors import Invalid, InvalidTransition
from kimo.core.storage import disk

MAX_AWAITING_CAPTURE = 5
State, Cause = Environment.State, Update.Cause


def deploy(
    environment: Environment,
    template: str,
    *,
    actor: str,
    replace: bool = False,
    env: dict[str, str] | None = None,
    secret_env: dict[str, str] | None = None,
) -> None:
    """Give the environment that version now, and start it. The variables are added to those that it has."""
    _admit(environment)
    version = resolve_template(environment.organization_id, template)
    with updates.holding(environment):
        added: updates.Variables = {"env": env, "secret_env": secret_env}
        is_new = updates.variables_with(environment, added) != updates.variables_with(environment, {})
        has_conflicts = environment.last_update and environment.last_update.conflict_count
        is_there = environment.version == Version(version.pk, "") and not (replace or has_conflicts or is_new)
        columns = {"cause": Cause.DEPLOY, "template": version, "replace": replace}
        variables = added if is_new else None
        update = updates.begin(
            environment, reason=f"Deploying {version}", actor=actor, variables=variables, **columns
        )
        if is_there:  # It only has to be ready.
            environment.amend(template=version, last_revision=update.revision - 1)
            updates.wake(environment, update.reason, actor)
            update.move(Update.start, reason=update.reason, actor=actor)


def roll_back(environment: Environment, *, actor: str, replace: bool = False) -> None:
    """Go back to the last version before the present one with which the environment has become ready."""
    _admit(environment)
    with updates.holding(environment):
        earlier = [each for each in updates.usable_versions(environment) if each != environment.version]
        if not earlier:
            raise InvalidTransition(f"{environment} has no earlier version that has become ready.")
        columns = {"cause": Cause.ROLLBACK, "replace": replace, **earlier[0]._asdict()}
        updates.begin(environment, reason="Rolling back", actor=actor, **columns)


def publish(source: Environment, to: str, *, actor: str, replace: bool = False) -> Environment:
    """Begin to deliver the source's files, as they are now, to a sibling. Returns the sibling."""
    target = environments().filter(LIVE, Q(name__iexact=to) | Q(pk=to), project=source.project_id).first()
    if target is None or target == source:
        raise Invalid.field("to", f"The project has no other environment named {to!r}.")
    with transaction.atomic():
        # In one order, or two that are published to each other at once would deadlock.
        for environment in sorted([source, target], key=lambda each: each.pk):
            updates.hold(environment)
        trigger, reason = Snapshot.Trigger.PUBLISH, f"To be published to {target}"
        files = _take(source, trigger, reason=reason, actor=actor, target_id=target.pk)
        columns: Columns = {"source": source, "snapshot_id": files.pk, "replace": replace}
        updates.begin(target, reason=f"Copying from {source}", actor=actor, cause=Cause.PUBLISH, **columns)
    return target


def take_snapshot(environment: Environment, *, actor: str, **settings: Any) -> Snapshot:
    """Begin a snapshot of the environment's workspace. One that sleeps is not woken."""
    with updates.holding(environment):
        return _take(environment, Snapshot.Trigger.REQUEST, reason="Asked for", actor=actor, **settings)


def restore(environment: Environment, snapshot: Snapshot, *, actor: str) -> None:
    """Replace the workspace with the snapshot's. One of its own also brings back the version that it ran."""
    _admit(environment)
    snapshots.check_usable(snapshot)
    template_id = snapshot.template_id if snapshot.source_id == environment.pk else None
    columns: Columns = {"snapshot_id": snapshot.pk, "template_id": template_id, "replace": True}
    with updates.holding(environment):
        updates.begin(
            environment, reason=f"Restoring {snapshot}", actor=actor, cause=Cause.RESTORE, **columns
        )


def _take(environment: Environment, trigger: Snapshot.Trigger, **columns: Any) -> Snapshot:
    _admit(environment)
    if not environment.revision:
        raise InvalidTransition(f"{environment} has no workspace until it has started once.")
    if len(saving.awaiting_capture(environment)) >= MAX_AWAITING_CAPTURE:
        raise InvalidTransition(
            f"{MAX_AWAITING_CAPTURE} snapshots of {environment} are being taken. Wait for one."
        )
    return saving.begin(environment, trigger, **columns)


def _admit(environment: Environment) -> None:
    if environment.state == State.DELETED:
        raise InvalidTransition("This environment has been deleted.")
    environment.project.admit()
    disk.admit_new_work()
