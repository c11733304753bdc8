"""These run in the porter. What they import is imported late, so that no other process carries it."""

from contextlib import suppress
from datetime import timedelta

from celery import shared_task
from django.utils import timezone

from environments.snapshots.models import ENDED_STATES, Snapshot
from kimo.core import spool
from kimo.core.leases import NoRoom
from kimo.core.tasks import postponed_by_outages

KEPT_FOR = timedelta(days=90)
FORGOTTEN_AT_ONCE = 500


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


@shared_task
def forget_old_snapshots() -> None:
    """One that is still due has blocks to let go of."""
    spool.remove_abandoned()
    old = Snapshot.objects.filter(
        state__in=ENDED_STATES, changed_at__lt=timezone.now() - KEPT_FOR, due_at=None
    )
    while ids := list(old.values_list("pk", flat=True)[:FORGOTTEN_AT_ONCE]):
        Snapshot.forget(ids)
