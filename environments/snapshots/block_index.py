"""The rows that say which blocks exist, which snapshots use them, and which one pays. It touches no storage.

Each change takes its organization's block lock, so that an upload and a removal never decide about one block
at once: a block in use is never doomed (marked for deletion), and a doomed one is never used again.
"""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager

from django.db import transaction
from django.db.models import Case, Exists, OuterRef, Q, QuerySet, Subquery, Sum, When
from django.utils import timezone

from environments.snapshots.models import KEPT, KEPT_FOR_FREE, Block, Snapshot, Use
from kimo.core.db import counters

State = Block.State
BY_FREE_SNAPSHOT = Q(snapshot__kept_for__in=KEPT_FOR_FREE)


def add_chunks(snapshot: Snapshot, stream: str, first: int, chunks: Sequence[tuple[str, int]]) -> list[Block]:
    """Record the (digest, length) chunks from position `first` of a stream. Returns the blocks to write."""
    with _lock_blocks(snapshot):
        blocks = _find_blocks(snapshot, dict(chunks), Q(state=State.STORED))
        new = Block.objects.bulk_create(
            Block(organization_id=snapshot.organization_id, digest=digest, length=length, payer=snapshot)
            for digest, length in dict(chunks).items()
            if digest not in blocks
        )
        blocks |= {block.digest: block for block in new}
        uses = (
            Use(snapshot=snapshot, stream=stream, position=position, block=blocks[digest])
            for position, (digest, _) in enumerate(chunks, first)
        )
        unique = ["snapshot", "stream", "position"]
        Use.objects.bulk_create(uses, update_conflicts=True, unique_fields=unique, update_fields=["block"])
    return new


def confirm(snapshot: Snapshot, written: Collection[Block]) -> None:
    """Mark written blocks as stored. Of two with one digest the earlier stays, unless it is damaged."""
    with _lock_blocks(snapshot):
        by_digest = _find_blocks(snapshot, [block.digest for block in written], KEPT)
        for block in written:
            block.state = State.STORED
            if existing := by_digest.get(block.digest):
                loser, winner = (existing, block) if existing.state == State.DAMAGED else (block, existing)
                Use.objects.filter(block=loser).update(block=winner)
                loser.state = State.DOOMED
                Block.objects.filter(pk=loser.pk).update(state=State.DOOMED, payer=snapshot)
        Block.objects.bulk_update(written, ["state", "stored_bytes"])
        _update_rates({each.payer_id for each in by_digest.values() if each.state == State.DOOMED})
        if snapshot.troubled_since:
            snapshot.update_if_current(troubled_since=None)


def abandon_unconfirmed(snapshot: Snapshot) -> None:
    """Mark for deletion the blocks that an earlier upload was still writing, since they may be incomplete."""
    with _lock_blocks(snapshot):
        snapshot.uses.filter(block__state=State.WRITING).delete()
        snapshot.blocks.filter(state=State.WRITING).update(state=State.DOOMED)


def release(snapshot: Snapshot) -> None:
    """Give each of the snapshot's blocks to another snapshot that uses it, or else mark it for deletion."""
    with _lock_blocks(snapshot):
        snapshot.uses.all().delete()
        _reassign_payers(snapshot.blocks.all(), Use.objects.all())
        snapshot.blocks.update(state=State.DOOMED)


def move_charges_from_free(snapshot: Snapshot) -> None:
    """Charge each of the snapshot's blocks to a paid snapshot that uses it, if a free one has it now.

    Otherwise a named session that wakes often would never be charged for the files that it leaves unchanged.
    """
    with _lock_blocks(snapshot):
        used = Block.objects.filter(KEPT, pk__in=snapshot.uses.values("block"))
        paid = Use.objects.filter(snapshot__state__in=(Snapshot.State.UPLOADING, Snapshot.State.READY))
        _reassign_payers(used.filter(payer__kept_for__in=KEPT_FOR_FREE), paid.exclude(BY_FREE_SNAPSHOT))


def mark_damaged(block: Block) -> bool:
    """Mark the block so that no later snapshot uses it. Returns False if it has been replaced meanwhile."""
    with transaction.atomic():
        counters.lock(f"blocks/{block.organization_id}")
        return bool(Block.objects.filter(KEPT, pk=block.pk).update(state=State.DAMAGED))


def sum_stored_bytes(snapshot: Snapshot) -> int:
    """Return the compressed size of all blocks that the snapshot uses, each counted once."""
    used = Block.objects.filter(pk__in=snapshot.uses.values("block"))
    return used.aggregate(total=Sum("stored_bytes", default=0))["total"]


@contextmanager
def _lock_blocks(snapshot: Snapshot) -> Iterator[None]:
    """Open a transaction that locks the organization's blocks and the snapshot. Raises LeaseLost."""
    with transaction.atomic():
        counters.lock(f"blocks/{snapshot.organization_id}")
        snapshot.lock_or_raise()
        yield


def _reassign_payers(blocks: QuerySet[Block], uses: QuerySet[Use]) -> None:
    """Charge each block to the oldest snapshot that has one of `uses` of it, ready and paid ones first."""
    users = uses.filter(block=OuterRef("pk"))
    is_ready = Q(snapshot__state=Snapshot.State.READY)
    rank = Case(When(is_ready & ~BY_FREE_SNAPSHOT, then=0), When(is_ready, then=1), default=2)
    new_payer = Subquery(users.order_by(rank, "snapshot__created_at").values("snapshot")[:1])
    shared = blocks.filter(Exists(users))
    if payers := set(shared.values_list(new_payer, flat=True).distinct()):
        payers |= set(shared.values_list("payer", flat=True).distinct())
        shared.update(payer=new_payer)
        _update_rates(payers)


def _update_rates(payers: Collection[str]) -> None:
    """Lock these snapshots and update their sizes and rates, because the blocks they pay for have changed."""
    for payer in Snapshot.objects.filter(pk__in=payers).select_for_update(no_key=True).order_by("pk"):
        Snapshot.objects.filter(pk=payer.pk).update(own_bytes=payer.billed_bytes)
        payer.sync_billing_interval(timezone.now())


def _find_blocks(snapshot: Snapshot, digests: Collection[str], which: Q) -> dict[str, Block]:
    """Return, by digest, the blocks of the snapshot's organization that have these digests and match."""
    found = Block.objects.filter(which, organization=snapshot.organization_id, digest__in=digests)
    return {block.digest: block for block in found}
