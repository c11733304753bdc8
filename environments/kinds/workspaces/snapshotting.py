"""Takes an environment's snapshots: on request, on a schedule, and for an update."""

from datetime import timedelta
from typing import Any

from django.db import transaction
from django.db.models import Q
from django.utils import timezone

from environments.kinds.workspaces.models import Environment, environments
from environments.snapshots import lifecycle as snapshots
from environments.snapshots.models import BEING_SAVED, Snapshot
from kimo.core.errors import QuotaExceeded
from kimo.core.scheduling.deadlines import MAX_PER_TICK, due_soon

Trigger, KeptFor = Snapshot.Trigger, Snapshot.KeptFor
KEPT_FOR = {
    Trigger.REQUEST: KeptFor.OWNER,
    Trigger.SCHEDULE: KeptFor.SCHEDULE,
    Trigger.PUBLISH: KeptFor.ROLLBACK,
    Trigger.UPDATE: KeptFor.RECOVERY,
}


def begin(
    environment: Environment, trigger: Snapshot.Trigger, *, reason: str, actor: str, **columns: Any
) -> Snapshot:
    """Create and return a snapshot of the workspace, and queue its capture. Call it in a transaction."""
    Environment.objects.filter(pk=environment.pk).update(due_at=due_soon())
    environment.enqueue_reconcile()
    return snapshots.create(
        environment.started_template,
        project_id=environment.project_id,
        source_id=environment.pk,
        tier=environment.definition.tier,
        trigger=trigger,
        kept_for=KEPT_FOR[trigger],
        origin=Snapshot.Origin.POD_OR_STORE,
        delivered_snapshot_id=environment.delivered_snapshot_id,
        manifest_id=environment.manifest_id,
        reason=reason,
        actor=actor,
        **columns,
    )


def awaiting_capture(environment: Environment) -> list[Snapshot]:
    """Return the environment's snapshots whose files have yet to be read."""
    return list(Snapshot.objects.filter(source_id=environment.pk, state=Snapshot.State.CREATING))


def begin_due_snapshots(actor: str) -> None:
    """Begin each scheduled snapshot that is due, unless nothing has changed, and schedule the next."""
    for environment in environments().filter(next_snapshot_at__lte=timezone.now())[:MAX_PER_TICK]:
        next_at = timezone.now() + timedelta(seconds=environment.snapshot_every_s or 0)
        with transaction.atomic():
            unchanged = Q(next_snapshot_at=environment.next_snapshot_at, revision=environment.revision)
            if not environment.update_if_current(unchanged, next_snapshot_at=next_at):
                continue
            if (
                environment.revision
                and not environment.project.halt_reason
                and _may_have_changed(environment)
            ):
                _begin_scheduled(environment, actor)


def prune_scheduled(environment_id: str, actor: str) -> None:
    """Delete the scheduled snapshots that are ready, beyond the number that the environment keeps."""
    keep = Environment.objects.values_list("snapshot_keep", flat=True).get(pk=environment_id)
    scheduled = Snapshot.objects.filter(source_id=environment_id, kept_for=KeptFor.SCHEDULE)
    ready = scheduled.filter(state=Snapshot.State.READY).order_by("-created_at")
    excess = Q(pk__in=list(ready.values_list("pk", flat=True)[keep:]), kept_for=KeptFor.SCHEDULE)
    snapshots.discard(excess, reason=f"Its schedule keeps {keep}", actor=actor)


def _begin_scheduled(environment: Environment, actor: str) -> None:
    """Begin a scheduled snapshot, or record on the environment that the snapshot quota is full."""
    try:
        begin(environment, Trigger.SCHEDULE, reason="On its environment's schedule", actor=actor)
    except QuotaExceeded as error:
        reason = f"A scheduled snapshot was not taken. {error.message.rstrip('.')}"
        environment.update_if_current(reason=reason)


def _may_have_changed(environment: Environment) -> bool:
    """Return False if the last scheduled snapshot is unfinished, or the environment has slept ever since.

    This keeps identical snapshots from pushing older ones out.
    """
    scheduled = Snapshot.objects.filter(source_id=environment.pk, trigger=Trigger.SCHEDULE)
    last = scheduled.filter(state__in=(*BEING_SAVED, Snapshot.State.READY)).order_by("created_at").last()
    if last is None:
        return True
    update = environment.last_update
    times = [environment.changed_at, environment.files_wanted_until, update.changed_at if update else None]
    return not last.is_transitional and (environment.needs_pod or max(filter(None, times)) > last.created_at)
