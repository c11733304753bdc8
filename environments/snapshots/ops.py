"""Retention and restore for snapshots."""

from collections.abc import Iterator
from datetime import timedelta

from django.utils import timezone

from environments.snapshots import ledger
from environments.snapshots.models import KEPT, Block, Snapshot
from kimo.core.storage import objects
from kimo.ops.restore import Restore
from kimo.ops.retention import Rule, in_states

SNAPSHOT_GRACE = timedelta(days=7)

RETENTION_RULES = [Rule(Snapshot, in_states("deleted", "error", due_at=None))]


def after_restore(restore: Restore) -> Iterator[str]:
    """Stop charging for snapshots that lack blocks, and put off expiries, which may have been moved since."""
    lost = _lost_blocks()
    for block in lost:  # Or a new snapshot of the same content would rely on it.
        ledger.report_damage(block)
    ready = Snapshot.objects.filter(state=Snapshot.State.READY)
    broken = set(ready.filter(uses__block__in=lost).values_list("pk", flat=True))
    for snapshot in ready:
        snapshot.set_charged(snapshot.pk not in broken)
        if snapshot.pk in broken:
            yield f"The snapshot {snapshot.pk} lacks blocks. Restore them, or delete it."
    # An expiry may have been put off since. This leaves the charge to end at the old one.
    spared_until = timezone.now() + SNAPSHOT_GRACE
    ready.filter(expires_at__lt=spared_until).update(expires_at=spared_until, due_at=spared_until)


def _lost_blocks() -> list[Block]:
    """One listing for each folder, where asking for each block would take hours on S3."""
    lost, folder, names = [], "", set[str]()
    kept = Block.objects.filter(KEPT)
    for block in kept.order_by("organization", "digest").iterator():
        place, _, name = block.key.rpartition("/")
        if place != folder:
            folder, names = place, set(objects.names_in(place))
        if name not in names:
            lost.append(block)
    return lost
