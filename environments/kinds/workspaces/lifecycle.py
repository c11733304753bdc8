"""What can be done to an environment. Each function commits a fact, and `reconcile` makes the pods follow."""

import unicodedata
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from typing import Any

from django.db import transaction
from django.utils import timezone
from django.utils.text import slugify
from redis import RedisError

from environments.catalog import grants
from environments.catalog import lifecycle as catalog
from environments.catalog.models import Template
from environments.kinds.workspaces import reconciler, saving, timers, updates
from environments.kinds.workspaces.models import Environment
from environments.pools import lifecycle as pools
from environments.runtime.storage import FIRST_REVISION
from environments.snapshots import lifecycle as snapshots
from environments.snapshots.models import Snapshot
from environments.workloads import addresses, logins
from environments.workloads.models import route_to
from kimo.core import crypto
from kimo.core.db.connections import refusing_duplicates
from kimo.core.db.ids import new_id, random_label
from kimo.core.db.state_machine import Columns
from kimo.core.errors import Invalid, InvalidTransition, KimoError, NotReady, Unavailable
from kimo.core.scheduling.deadlines import soon
from kimo.core.storage import disk
from projects.models import Project, project_admits

State = Environment.State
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
    with refusing_duplicates(DUPLICATES):
        if spare := pools.claim(version, Environment.kind) if can_be_warm else None:
            environment.id, environment.state = spare.id, State.ACTIVE
            settings |= {"warm": True, "revision": FIRST_REVISION, **route_to(spare.pod)}
            settings["good_versions"] = [environment.version]
        if snapshot:
            snapshots.hold(snapshot, environment.pk)
        for column, value in _columns(environment, settings).items():
            setattr(environment, column, value)
        timers.start(environment)
        environment.begin(reason="Claimed from the pool" if spare else "Created", actor=actor)
        environment.hurry()
    return environment


def update(environment: Environment, **settings: Any) -> None:
    """Change its settings. What shapes the pod or its files counts from the next start, the rest now."""
    if "template" in settings:
        settings["template"] = resolve_template(environment.organization_id, settings["template"])
    # A start that is under way takes the new template. A gateway may yet write a timer with the old TTL.
    if settings.keys() & {"template", "agent_ttl_s", "app_ttl_s"}:
        settings["due_at"] = soon()

    def attempt() -> bool:
        _refuse_deleted(environment)
        return not settings or environment.amend(**_columns(environment, settings))

    with refusing_duplicates(DUPLICATES):
        environment.insist(attempt)
    timers.shorten(environment)
    if "snapshot_keep" in settings:
        saving.drop_old_scheduled(environment.pk, "kimo")
    if environment.is_held_for_update:
        environment.hurry()


def wake(environment: Environment, *, actor: str) -> None:
    _start(environment, Environment.wake, "Woken on request", actor)


def restart(environment: Environment, *, actor: str) -> None:
    _start(environment, Environment.restart, "Restarted on request", actor)


def retry(environment: Environment, *, actor: str) -> None:
    _start(environment, Environment.retry, "Retried on request", actor)


def suspend(environment: Environment, *, actor: str) -> None:
    environment.insist(
        lambda: environment.move(Environment.suspend, reason="Suspended on request", actor=actor)
    )
    environment.hurry()


def delete(environment: Environment, *, actor: str) -> None:
    environment.insist(lambda: environment.move(Environment.remove, reason="Deleted on request", actor=actor))
    updates.release_unused_snapshots(environment)
    environment.hurry()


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


def resolve_template(organization_id: str, reference: str) -> Template:
    """Return the version that the reference means, if an environment can run it."""
    template = catalog.resolve(organization_id, reference)
    grants.check_lasting_workspace(template.definition.user)
    return template


def _record_activity(environment: Environment, activity: str) -> None:
    if timers.record_activity([(environment.pk, activity, environment.ttl_s(activity))]):
        environment.refresh_from_db()


def _wake_if_suspended(environment: Environment, actor: str) -> None:
    def attempt() -> bool:
        return environment.state != State.SUSPENDED or _try_start(
            environment, Environment.wake, "Accessed", actor
        )

    environment.insist(attempt)


def _start(environment: Environment, arrow: Callable[..., Columns], reason: str, actor: str) -> None:
    environment.insist(lambda: _try_start(environment, arrow, reason, actor))


def _try_start(environment: Environment, arrow: Callable[..., Columns], reason: str, actor: str) -> bool:
    environment.project.admit()
    with transaction.atomic():
        if won := environment.move(arrow, project_admits(), reason=reason, actor=actor):
            timers.start(environment)  # Before the commit, so that nobody sees it starting and unwanted.
            environment.hurry()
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
        addresses.check_chosen(columns["host"])
    if "snapshot_every_s" in columns:
        every_s = columns["snapshot_every_s"]
        columns["next_snapshot_at"] = every_s and timezone.now() + timedelta(seconds=every_s)
    if columns.keys() & {"env", "secret_env"}:  # No rollback is to undo this.
        columns["sealed_good_variables"] = ""
    if "secret_env" in columns:
        columns["sealed_secret_env"] = crypto.seal(columns.pop("secret_env"), environment.pk)
    return columns
