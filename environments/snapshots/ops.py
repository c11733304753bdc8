"""Retention and restore for snapshots."""

from collections.abc import Iterator
from datetime import timedelta
from typing import Any

from django.db.models import Q
from django.utils import timezone

from environments.snapshots import block_index, lifecycle
from environments.snapshots.models import BEING_SAVED, ENDED_STATES, KEPT, Block, Hold, Snapshot
from kimo.core.storage import objects
from kimo.ops.restore import Restore
from kimo.ops.retention import BATCH, Rule, delete_all, in_states
from projects.models import Organization, Project

SNAPSHOT_GRACE = timedelta(days=7)

RETENTION_RULES = [Rule(Snapshot, in_states("deleted", "error", due_at=None))]


def after_restore(restore: Restore) -> Iterator[str]:
    """Stop charging for snapshots that lack blocks, yield a message for each, and postpone near expiries."""
    lost = _find_lost_blocks()
    for block in lost:  # Otherwise a new snapshot of the same content would rely on it.
        block_index.mark_damaged(block)
    ready = Snapshot.objects.filter(state=Snapshot.State.READY)
    broken = set(ready.filter(uses__block__in=lost).values_list("pk", flat=True))
    for snapshot in ready:
        snapshot.restore_billing(snapshot.pk not in broken)
        if snapshot.pk in broken:
            yield f"The snapshot {snapshot.pk} lacks blocks. Restore them, or delete it."
    # An expiry may have been postponed since the backup. The charge still ends at the old one.
    spared_until = timezone.now() + SNAPSHOT_GRACE
    ready.filter(expires_at__lt=spared_until).update(expires_at=spared_until, due_at=spared_until)


def _find_lost_blocks() -> list[Block]:
    """Return the blocks that storage lacks. It lists folders, since a request for each block takes hours."""
    lost, folder, names = [], "", set[str]()
    for block in Block.objects.filter(KEPT).order_by("organization", "digest").iterator():
        parent, _, name = block.key.rpartition("/")
        if parent != folder:
            folder, names = parent, set(objects.list_names(parent))
        if name not in names:
            lost.append(block)
    return lost


def purge_project(project: Project, actor: str) -> bool:
    return _purge(actor, organization=project.organization_id, project=project)


def purge_organization(organization: Organization, actor: str) -> bool:
    return _purge(actor, organization=organization)


def _purge(actor: str, **filters: Any) -> bool:
    """Delete the matching snapshots, then their blocks and rows. Returns whether none is left."""
    rows = Snapshot.objects.filter(**filters)
    kept = rows.filter(state__in=(*BEING_SAVED, Snapshot.State.READY)).values_list("pk", flat=True)
    lifecycle.discard(Q(pk__in=list(kept[:BATCH])), reason="Its project is being deleted", actor=actor)
    # An environment of another project that has never started could hold one for ever.
    Hold.objects.filter(snapshot__in=rows).delete()
    return not rows.exclude(state__in=ENDED_STATES, due_at=None).exists() and delete_all(Snapshot, **filters)
