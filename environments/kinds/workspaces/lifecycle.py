"""The operations on an environment. Each commits a change to the row, and the reconciler updates the pods."""

import unicodedata
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from typing import Any

from django.db import transaction
from django.db.models import Q
from django.utils import timezone
from django.utils.text import slugify
from redis import RedisError

from environments.catalog import grants
from environments.catalog import lifecycle as catalog
from environments.catalog.models import Template
from environments.controller.live_pods import live_pods
from environments.kinds.workspaces import quotas, reconciler, snapshotting, timers, updates
from environments.kinds.workspaces.models import LIVE, Environment, Update, Version, environments
from environments.nodes.models import check_can_restart
from environments.pools import lifecycle as pools
from environments.runtime.storage import FIRST_REVISION
from environments.snapshots import lifecycle as snapshots
from environments.snapshots.models import Snapshot
from environments.workloads import hosts, logins
from environments.workloads.models import route_to
from kimo.core import crypto
from kimo.core.db.connections import translate_unique_violations
from kimo.core.db.ids import new_id, random_label
from kimo.core.db.state_machine import Columns
from kimo.core.errors import Invalid, InvalidTransition, KimoError, NotReady, Unavailable
from kimo.core.scheduling.deadlines import due_soon
from kimo.core.storage import disk
from projects.access import Scope
from projects.lifecycle import audit, record_staff_entry
from projects.models import Ownership, Project, project_is_not_halted
from projects.people import People, check_not_personal, choose_for_existing, require_control
from projects.quotas import OverQuota
from projects.quotas import enforce as enforce_quota

MAX_AWAITING_CAPTURE = 5
MAX_REPLACED_SECRETS = 1000

State, Cause, Trigger = Environment.State, Update.Cause, Snapshot.Trigger
UNIQUE_ERRORS = {
    "environment_name": Invalid.field("name", "The project has an environment of this name."),
    "environment_host": Invalid.field("host", "Another environment has this host."),
    "personal_is_private": Invalid.field("public", "An environment with an `owner` cannot be public."),
}


class EnvironmentHasFailed(KimoError):
    status = 409
    code = "environment_failed"


def create(
    project: Project,
    template: str = "",
    *,
    actor: str,
    name: str = "",
    snapshot: Snapshot | None = None,
    people: People | None = None,
    **settings: Any,
) -> Environment:
    """Create and return an environment, from a warm pool's spare if possible. `settings` are API fields.

    A `snapshot` seeds the workspace and supplies the template, unless `template` is given. With `people`,
    the environment is personal to them.
    """
    project.raise_if_halted()
    disk.admit_new_work()
    if snapshot and not template:
        template = snapshot.template_id
    if not template:
        raise Invalid.field("template", "Give this, or a `snapshot_id`.")
    version = resolve_template(project.organization_id, template)
    environment = Environment(
        id=new_id(Environment.id_prefix),
        organization_id=project.organization_id,
        project=project,
        name=name or f"{version.name}-{random_label(4)}",
        template=version,
        started_template=snapshot.template if snapshot else version,
    )
    if snapshot:
        settings |= {"snapshot_id": snapshot.pk, "delivered_snapshot_id": snapshot.delivered_snapshot_id}
        settings["manifest_id"] = snapshot.manifest_id
    stem = slugify(unicodedata.normalize("NFKD", name or version.name).replace("_", "-"))[:24].strip("-")
    settings.setdefault("host", f"{stem or 'env'}-{random_label(10)}")
    # A spare's command is running already, so no variable can reach it.
    can_be_warm = not (settings.get("env") or settings.get("secret_env") or snapshot)
    with translate_unique_violations(UNIQUE_ERRORS):
        spare = pools.claim(version, Environment.kind) if can_be_warm else None
        if spare:
            environment.id, environment.state = spare.id, State.ACTIVE
            settings |= {"warm": True, "revision": FIRST_REVISION, **route_to(spare.pod)}
            settings["good_versions"] = [environment.version]
            settings["has_had_other_user"] = not version.definition.has_default_user
        if snapshot:
            snapshots.add_hold(snapshot, environment.pk)
        if people:
            environment.ownership = people.save(environment.pk, project)
        for column, value in _to_columns(environment, settings).items():
            setattr(environment, column, value)
        timers.start(environment)
        environment.save_new(reason="Claimed from the pool" if spare else "Created", actor=actor)
        enforce_quota(project.organization_id, project.pk)
        environment.enqueue_reconcile()
    return environment


def update(environment: Environment, **settings: Any) -> None:
    """Change the environment's settings. The template and variables apply from the next start, others now."""
    if "template" in settings:
        settings["template"] = resolve_template(environment.organization_id, settings["template"])
    # A start that is under way takes the new template. A gateway may yet write a timer with the old TTL.
    if settings.keys() & {"template", "agent_ttl_s", "app_ttl_s"}:
        settings["due_at"] = due_soon()

    def attempt() -> bool:
        environment.check_not_deleted()
        return not settings or environment.update_if_current(**_to_columns(environment, settings))

    with translate_unique_violations(UNIQUE_ERRORS):
        environment.retry_on_conflict(attempt)
        if "template" in settings:
            quotas.enforce_growth(environment, environment.template_id)
    timers.shorten(environment)
    if "snapshot_keep" in settings:
        snapshotting.prune_scheduled(environment.pk, "kimo")
    if environment.is_blocked_by_update:
        environment.enqueue_reconcile()


def change_access(environment: Environment, scope: Scope, **fields: Any) -> None:
    """Change the environment's `owner`, `shared_with` or `public`, and record that.

    Raises Forbidden unless the caller may, and Invalid for someone who is no member or for a public one
    with an owner.
    """
    with translate_unique_violations(UNIQUE_ERRORS), updates.locked(environment):
        environment.check_not_deleted()
        before, public = _describe_access(environment), fields.pop("public", environment.public)
        people = choose_for_existing(scope, environment.project, environment.ownership, **fields)
        ownership = people.save(environment.pk, environment.project) if people else None
        environment.update_if_current(ownership=ownership, public=public)
        if not ownership:
            Ownership.objects.filter(pk=environment.pk).delete()
        after = _describe_access(environment)
        if changes := {
            name: {"from": before[name], "to": after[name]} for name in after if before[name] != after[name]
        }:
            audit(environment, "access_changed", actor=scope.actor, changes=changes)


def _describe_access(environment: Environment) -> dict[str, Any]:
    ownership = environment.ownership
    return {
        "owner": str(ownership) if ownership else None,
        "shared_with": ownership.shared_names if ownership else [],
    }


def wake(environment: Environment, *, actor: str) -> None:
    _start(environment, Environment.wake, "Woken on request", actor)


def restart(environment: Environment, *, actor: str) -> None:
    """Replace an active environment's pod. Raises InvalidTransition if no node could take the new one."""
    if environment.state == State.ACTIVE:
        check_can_restart(Environment.kind)
    _start(environment, Environment.restart, "Restarted on request", actor)


def retry(environment: Environment, *, actor: str) -> None:
    _start(environment, Environment.retry, "Retried on request", actor)


def suspend(environment: Environment, *, actor: str) -> None:
    """Suspend the environment, so that its pod is deleted and its workspace is kept."""
    environment.transition_with_retry(Environment.suspend, reason="Suspended on request", actor=actor)
    environment.enqueue_reconcile()


def delete(environment: Environment, *, actor: str) -> None:
    """Mark the environment deleted, and queue the removal of its pod and workspace."""
    environment.transition_with_retry(Environment.remove, reason="Deleted on request", actor=actor)
    updates.release_unused_snapshots(environment)
    environment.enqueue_reconcile()


def keep_alive(environment: Environment, activity: str, *, actor: str) -> None:
    """Extend the "agent" or "app" timer for activity that bypassed the gateway, and wake the environment."""
    _admit(environment)
    try:
        _record_activity(environment, activity)
    except RedisError:
        raise Unavailable("Redis cannot be reached. Nothing is suspended until it can.") from None
    _wake_if_suspended(environment, actor)


def ensure(environment: Environment, activity: str, *, actor: str, recheck: bool = False) -> None:
    """Record activity and wake the environment. Raise NotReady or EnvironmentHasFailed unless it has a route.

    Pass `recheck` after a call to the cached address has failed, to check the pod even if there is a route.
    """
    _admit(environment)
    if environment.needs_pod:
        with suppress(RedisError):
            _record_activity(environment, activity)
        if recheck or not _has_route(environment):
            reconciler.reconcile(environment.pk, actor)
            environment.refresh_from_db()
    _wake_if_suspended(environment, actor)
    _check_not_failed(environment)
    if not _has_route(environment):
        raise NotReady(f"The environment is not ready yet. {environment.reason}.")


def prepare_for_exec(environment: Environment, *, actor: str, for_files: bool = False) -> None:
    """Record a run, file call or terminal as agent activity, and wake the environment if it is suspended.

    Raises EnvironmentHasFailed or OverQuota if it cannot start, except `for_files` when it has a workspace:
    a helper pod then serves the files.
    """
    _admit(environment)
    with suppress(RedisError):
        _record_activity(environment, "agent")
    can_use_helper = for_files and environment.revision
    try:
        _wake_if_suspended(environment, actor)
    except OverQuota:
        environment.refresh_from_db()
        if not can_use_helper:
            raise
    if not can_use_helper:
        _check_not_failed(environment)


def log_in(environment: Environment, port: str | None = None, *, scope: Scope) -> logins.Login:
    """Issue a single-use login link to the environment's port, or to its first HTTP port."""
    _admit(environment)
    return logins.issue_for_port(environment, scope, port)


def deploy(
    environment: Environment,
    template: str,
    *,
    actor: str,
    replace: bool = False,
    env: dict[str, str] | None = None,
    secret_env: dict[str, str] | None = None,
) -> None:
    """Begin an update that moves the environment to `template`, adds the variables, and starts the app."""
    _admit_file_work(environment)
    version = resolve_template(environment.organization_id, template)
    with updates.locked(environment):
        quotas.check_start(environment, version.pk)
        added: updates.Variables = {"env": env, "secret_env": secret_env}
        has_new_env = updates.variables_with(environment, added) != updates.variables_with(environment, {})
        has_conflicts = environment.last_update and environment.last_update.conflict_count
        has_version = environment.version == Version(version.pk, "")
        columns = {"cause": Cause.DEPLOY, "template": version, "replace": replace}
        reason, variables = f"Deploying {version}", added if has_new_env else None
        update = updates.begin(environment, reason=reason, actor=actor, variables=variables, **columns)
        if has_version and not (replace or has_conflicts or has_new_env):  # There is nothing to copy.
            environment.update_if_current(template=version, last_revision=update.revision - 1, problem="")
            updates.wake(environment, update.reason, actor)
            update.transition_to(Update.start, reason=update.reason, actor=actor)
        quotas.enforce_growth(environment, version.pk)


def roll_back(environment: Environment, *, actor: str, replace: bool = False) -> None:
    """Begin an update to the last other version that became ready. Raises InvalidTransition if none did."""
    _admit_file_work(environment)
    with updates.locked(environment):
        earlier = [each for each in updates.usable_versions(environment) if each != environment.version]
        if not earlier:
            raise InvalidTransition(f"{environment} has no earlier version that has become ready.")
        columns = {"cause": Cause.ROLLBACK, "replace": replace, **earlier[0]._asdict()}
        updates.begin(environment, reason="Rolling back", actor=actor, **columns)
        quotas.check_start(environment, earlier[0].template_id)
        quotas.enforce_growth(environment, earlier[0].template_id)


def publish(source: Environment, to: str, *, scope: Scope, replace: bool = False) -> Environment:
    """Begin to copy a snapshot of `source` to the project's environment `to`, and return that environment."""
    siblings, actor = scope.restrict(environments().filter(LIVE, project=source.project_id)), scope.actor
    target = siblings.filter(Q(name__iexact=to) | Q(pk=to)).first()
    if target is None or target == source:
        raise Invalid.field("to", f"The project has no other environment named {to!r}.")
    require_control(scope, target.organization_id, target.ownership)
    record_staff_entry(scope, target.pk)
    with transaction.atomic():
        # Lock in id order, or two environments that publish to each other at once would deadlock.
        for environment in sorted([source, target], key=lambda each: each.pk):
            updates.lock(environment)
        reason = f"To be published to {target.name_for_others}"
        snapshot = _begin_snapshot(source, Trigger.PUBLISH, reason=reason, actor=actor, target_id=target.pk)
        columns: Columns = {"source": source, "snapshot_id": snapshot.pk, "replace": replace}
        updates.begin(
            target,
            reason=f"Copying from {source.name_for_others}",
            actor=actor,
            cause=Cause.PUBLISH,
            **columns,
        )
    return target


def take_snapshot(environment: Environment, *, actor: str, **settings: Any) -> Snapshot:
    """Begin and return a snapshot of the environment's workspace, without waking the environment."""
    with updates.locked(environment):
        return _begin_snapshot(environment, Trigger.REQUEST, reason="Asked for", actor=actor, **settings)


def restore(environment: Environment, snapshot: Snapshot, *, actor: str) -> None:
    """Begin to replace the workspace with the snapshot. The environment's own also restores its template."""
    _admit_file_work(environment)
    snapshots.check_usable(snapshot)
    template_id = snapshot.template_id if snapshot.source_id == environment.pk else None
    columns: Columns = {"cause": Cause.RESTORE, "snapshot_id": snapshot.pk, "template_id": template_id}
    with updates.locked(environment):
        if not environment.ownership_id:
            check_not_personal(snapshot.source_id)
        updates.begin(environment, reason=f"Restoring {snapshot}", actor=actor, replace=True, **columns)
        quotas.enforce_growth(environment, template_id)


def resolve_template(organization_id: str, reference: str) -> Template:
    """Return the template version that `reference` names. Raises if an environment cannot run it."""
    template = catalog.resolve(organization_id, reference)
    grants.check_environment(template.definition.user)
    return template


def _begin_snapshot(environment: Environment, trigger: Snapshot.Trigger, **columns: Any) -> Snapshot:
    """Begin a snapshot, with the row locked. Raises if there is no workspace, or too many are in progress."""
    _admit_file_work(environment)
    if not environment.revision:
        raise InvalidTransition(f"{environment} has no workspace until it has started once.")
    if len(snapshotting.awaiting_capture(environment)) >= MAX_AWAITING_CAPTURE:
        message = f"{MAX_AWAITING_CAPTURE} snapshots of {environment} are being taken. Wait for one."
        raise InvalidTransition(message)
    return snapshotting.begin(environment, trigger, **columns)


def _admit(environment: Environment) -> None:
    """Raise if the environment is deleted, or its project is disabled or at a spend cap."""
    environment.check_not_deleted()
    environment.project.raise_if_halted()


def _admit_file_work(environment: Environment) -> None:
    """Raise if the environment is deleted, its project is halted, or the disk is full."""
    _admit(environment)
    disk.admit_new_work()


def _record_activity(environment: Environment, activity: str) -> None:
    """Extend the activity's timer, and reload the row if it may have been suspended. Raises RedisError."""
    if timers.record_activity([(environment.pk, activity, environment.ttl_s(activity))]):
        environment.refresh_from_db()


def _wake_if_suspended(environment: Environment, actor: str) -> None:
    def attempt() -> bool:
        if environment.state != State.SUSPENDED:
            return True
        return _try_start(environment, Environment.wake, "Accessed", actor)

    environment.retry_on_conflict(attempt)


def _start(environment: Environment, transition: Callable[..., Columns], reason: str, actor: str) -> None:
    """Apply a transition that starts the environment, and retry if another writer changes the row first."""
    environment.retry_on_conflict(lambda: _try_start(environment, transition, reason, actor))


def _try_start(environment: Environment, transition: Callable[..., Columns], reason: str, actor: str) -> bool:
    """Apply a starting transition and start the idle timers. Returns False if another writer came first."""
    environment.project.raise_if_halted()
    with transaction.atomic():
        if started := environment.transition_to(
            transition, project_is_not_halted(), reason=reason, actor=actor
        ):
            if transition != Environment.restart:
                enforce_quota(environment.organization_id, environment.project_id)
            timers.start(environment)  # Before the commit, so that no reconcile sees it starting and idle.
            environment.enqueue_reconcile()
    return started


def _has_route(environment: Environment) -> bool:
    """Return whether the environment has an address, and its pod is still there."""
    return bool(environment.pod_ip) and live_pods.check(environment.routed_address)


def _check_not_failed(environment: Environment) -> None:
    if environment.state == State.FAILED:
        raise EnvironmentHasFailed(f"{environment.reason}. Fix that, then retry the environment.")


def _to_columns(environment: Environment, settings: dict[str, Any]) -> Columns:
    """Return the column values for these API settings, with the host checked and the secrets encrypted."""
    columns = dict(settings)
    if "host" in columns:
        hosts.check_chosen(columns["host"])
    if "snapshot_every_s" in columns:
        every_s = columns["snapshot_every_s"]
        columns["next_snapshot_at"] = timezone.now() + timedelta(seconds=every_s) if every_s else None
    if columns.keys() & {"env", "secret_env"}:  # A rollback must not undo this change.
        columns["sealed_good_variables"] = ""
    if "secret_env" in columns:
        columns |= {"sealed_replaced_secrets": "", "secrets_changed_in": environment.generation}
        with suppress(crypto.SecretUnreadable):  # Setting secrets anew is the fix for a lost key.
            if replaced := list(dict.fromkeys(environment.secrets))[:MAX_REPLACED_SECRETS]:
                columns["sealed_replaced_secrets"] = crypto.seal(replaced, environment.pk)
        columns["sealed_secret_env"] = crypto.seal(columns.pop("secret_env"), environment.pk)
    return columns
