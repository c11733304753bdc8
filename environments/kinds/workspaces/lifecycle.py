"""What can be done to an environment. Each function commits a fact, and `reconcile` makes the pods follow."""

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
from environments.kinds.workspaces import reconciler, saving, timers, updates
from environments.kinds.workspaces.models import LIVE, Environment, Update, Version, environments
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
from projects.models import Project, project_admits

MAX_AWAITING_CAPTURE = 5

State, Cause = Environment.State, Update.Cause
DUPLICATES = {
    "environment_name": Invalid.field("name", "The project has an environment of this name."),
    "environment_host": Invalid.field("host", "Another environment has this host."),
}


class Failed(KimoError):
    status = 409
    code = "environment_failed"


def create(
    project: Project,
    template: str = "",
    *,
    actor: str,
    name: str = "",
    snapshot: Snapshot | None = None,
    **settings: Any,
) -> Environment:
    """Create an environment. One that begins as a snapshot has its template, unless it is given another."""
    project.admit()
    disk.admit_new_work()
    if not (template or snapshot):
        raise Invalid.field("template", "Give this, or a `snapshot_id`.")
    version = resolve_template(
        project.organization_id, template or (snapshot.template_id if snapshot else "")
    )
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
    with translate_unique_violations(DUPLICATES):
        if spare := pools.claim(version, Environment.kind) if can_be_warm else None:
            environment.id, environment.state = spare.id, State.ACTIVE
            settings |= {"warm": True, "revision": FIRST_REVISION, **route_to(spare.pod)}
            settings["good_versions"] = [environment.version]
        if snapshot:
            snapshots.hold(snapshot, environment.pk)
        for column, value in _columns(environment, settings).items():
            setattr(environment, column, value)
        timers.start(environment)
        environment.save_new(reason="Claimed from the pool" if spare else "Created", actor=actor)
        environment.enqueue_reconcile()
    return environment


def update(environment: Environment, **settings: Any) -> None:
    """Change its settings. What shapes the pod or its files counts from the next start, the rest now."""
    if "template" in settings:
        settings["template"] = resolve_template(environment.organization_id, settings["template"])
    # A start that is under way takes the new template. A gateway may yet write a timer with the old TTL.
    if settings.keys() & {"template", "agent_ttl_s", "app_ttl_s"}:
        settings["due_at"] = due_soon()

    def attempt() -> bool:
        _refuse_deleted(environment)
        return not settings or environment.update_if_current(**_columns(environment, settings))

    with translate_unique_violations(DUPLICATES):
        environment.retry_on_conflict(attempt)
    timers.shorten(environment)
    if "snapshot_keep" in settings:
        saving.drop_old_scheduled(environment.pk, "kimo")
    if environment.is_held_for_update:
        environment.enqueue_reconcile()


def wake(environment: Environment, *, actor: str) -> None:
    _start(environment, Environment.wake, "Woken on request", actor)


def restart(environment: Environment, *, actor: str) -> None:
    _start(environment, Environment.restart, "Restarted on request", actor)


def retry(environment: Environment, *, actor: str) -> None:
    _start(environment, Environment.retry, "Retried on request", actor)


def suspend(environment: Environment, *, actor: str) -> None:
    environment.retry_on_conflict(
        lambda: environment.transition_to(Environment.suspend, reason="Suspended on request", actor=actor)
    )
    environment.enqueue_reconcile()


def delete(environment: Environment, *, actor: str) -> None:
    environment.retry_on_conflict(
        lambda: environment.transition_to(Environment.remove, reason="Deleted on request", actor=actor)
    )
    updates.release_unused_snapshots(environment)
    environment.enqueue_reconcile()


def keep_alive(environment: Environment, activity: str, *, actor: str) -> None:
    """Activity that did not pass through the gateway. Like any other, it wakes."""
    _refuse_deleted(environment)
    environment.project.admit()
    try:
        _record_activity(environment, activity)
    except RedisError:
        raise Unavailable("Redis cannot be reached. Nothing is suspended until it can.") from None
    _wake_if_suspended(environment, actor)


def ensure(environment: Environment, activity: str, *, actor: str, doubt: bool = False) -> None:
    """Return only if the environment can be routed to now, and otherwise get it going.

    With `doubt`, a call to the cached address has failed, so the pod is read in any case.
    """
    _refuse_deleted(environment)
    environment.project.admit()
    if environment.needs_pod:
        with suppress(RedisError):
            _record_activity(environment, activity)
        if doubt or not environment.pod_ip:
            reconciler.reconcile(environment.pk, actor)
            environment.refresh_from_db()
    _wake_if_suspended(environment, actor)
    _refuse_failed(environment)
    if not environment.pod_ip:
        raise NotReady(f"The environment is not ready yet. {environment.reason}.")


def enter(environment: Environment, *, actor: str, for_files: bool = False) -> None:
    """Record a run, a file call or a terminal as activity, which wakes it. Only files outlast a failure."""
    _refuse_deleted(environment)
    environment.project.admit()
    with suppress(RedisError):
        _record_activity(environment, "agent")
    _wake_if_suspended(environment, actor)
    if not (for_files and environment.revision):
        _refuse_failed(environment)


def log_in(environment: Environment, port: str | None = None, *, actor: str) -> logins.Login:
    _refuse_deleted(environment)
    environment.project.admit()
    return logins.issue(environment, port, actor=actor)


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
    _admit_work_on_files(environment)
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
            environment.update_if_current(template=version, last_revision=update.revision - 1)
            updates.wake(environment, update.reason, actor)
            update.transition_to(Update.start, reason=update.reason, actor=actor)


def roll_back(environment: Environment, *, actor: str, replace: bool = False) -> None:
    """Go back to the last version before the present one with which the environment has become ready."""
    _admit_work_on_files(environment)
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
        files = _begin_snapshot(source, trigger, reason=reason, actor=actor, target_id=target.pk)
        columns: Columns = {"source": source, "snapshot_id": files.pk, "replace": replace}
        updates.begin(target, reason=f"Copying from {source}", actor=actor, cause=Cause.PUBLISH, **columns)
    return target


def take_snapshot(environment: Environment, *, actor: str, **settings: Any) -> Snapshot:
    """Begin a snapshot of the environment's workspace. One that sleeps is not woken."""
    with updates.holding(environment):
        return _begin_snapshot(
            environment, Snapshot.Trigger.REQUEST, reason="Asked for", actor=actor, **settings
        )


def restore(environment: Environment, snapshot: Snapshot, *, actor: str) -> None:
    """Replace the workspace with the snapshot's. One of its own also brings back the version that it ran."""
    _admit_work_on_files(environment)
    snapshots.check_usable(snapshot)
    template_id = snapshot.template_id if snapshot.source_id == environment.pk else None
    columns: Columns = {"snapshot_id": snapshot.pk, "template_id": template_id, "replace": True}
    with updates.holding(environment):
        updates.begin(
            environment, reason=f"Restoring {snapshot}", actor=actor, cause=Cause.RESTORE, **columns
        )


def resolve_template(organization_id: str, reference: str) -> Template:
    """Return the version that the reference means, if an environment can run it."""
    template = catalog.resolve(organization_id, reference)
    grants.check_lasting_workspace(template.definition.user)
    return template


def _begin_snapshot(environment: Environment, trigger: Snapshot.Trigger, **columns: Any) -> Snapshot:
    _admit_work_on_files(environment)
    if not environment.revision:
        raise InvalidTransition(f"{environment} has no workspace until it has started once.")
    if len(saving.awaiting_capture(environment)) >= MAX_AWAITING_CAPTURE:
        raise InvalidTransition(
            f"{MAX_AWAITING_CAPTURE} snapshots of {environment} are being taken. Wait for one."
        )
    return saving.begin(environment, trigger, **columns)


def _admit_work_on_files(environment: Environment) -> None:
    """Raise if the environment is deleted, its project is halted, or the disk is full."""
    _refuse_deleted(environment)
    environment.project.admit()
    disk.admit_new_work()


def _record_activity(environment: Environment, activity: str) -> None:
    if timers.record_activity([(environment.pk, activity, environment.ttl_s(activity))]):
        environment.refresh_from_db()


def _wake_if_suspended(environment: Environment, actor: str) -> None:
    def attempt() -> bool:
        return environment.state != State.SUSPENDED or _try_start(
            environment, Environment.wake, "Accessed", actor
        )

    environment.retry_on_conflict(attempt)


def _start(environment: Environment, transition: Callable[..., Columns], reason: str, actor: str) -> None:
    environment.retry_on_conflict(lambda: _try_start(environment, transition, reason, actor))


def _try_start(environment: Environment, transition: Callable[..., Columns], reason: str, actor: str) -> bool:
    environment.project.admit()
    with transaction.atomic():
        if won := environment.transition_to(transition, project_admits(), reason=reason, actor=actor):
            timers.start(environment)  # Before the commit, so that nobody sees it starting and unwanted.
            environment.enqueue_reconcile()
    return won


def _refuse_deleted(environment: Environment) -> None:
    if environment.state == State.DELETED:
        raise InvalidTransition("This environment has been deleted.")


def _refuse_failed(environment: Environment) -> None:
    if environment.state == State.FAILED:
        raise Failed(f"{environment.reason}. Mend that, then retry it.")


def _columns(environment: Environment, settings: dict[str, Any]) -> Columns:
    columns = dict(settings)
    if "host" in columns:
        hosts.check_chosen(columns["host"])
    if "snapshot_every_s" in columns:
        every_s = columns["snapshot_every_s"]
        columns["next_snapshot_at"] = every_s and timezone.now() + timedelta(seconds=every_s)
    if columns.keys() & {"env", "secret_env"}:  # No rollback is to undo this.
        columns["sealed_good_variables"] = ""
    if "secret_env" in columns:
        columns["sealed_secret_env"] = crypto.seal(columns.pop("secret_env"), environment.pk)
    return columns
