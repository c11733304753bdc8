"""These run in the porter. What they import is imported late, so that no other process carries it."""

from contextlib import suppress

from celery import shared_task

from environments.snapshots.models import Snapshot
from kimo.core.scheduling.leases import NoRoom
from kimo.core.scheduling.tasks import postponed_by_outages


@shared_task
def advance(snapshot_id: str) -> None:
    from environments.snapshots.reconciler import reconcile

    with postponed_by_outages(snapshot_id), suppress(NoRoom):
        snapshot = Snapshot.objects.filter(pk=snapshot_id).first()
        if snapshot and snapshot.take_lease():
            with snapshot.renewing_lease():
                reconcile(snapshot)


@shared_task
def restore(owner_id: str) -> None:
    from environments.snapshots.restores import send

    with postponed_by_outages(f"The restore of {owner_id}"), suppress(NoRoom):
        send(owner_id)
