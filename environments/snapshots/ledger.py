"""Which blocks there are, who uses them, and who pays. It touches rows only.

Each change holds its organization's ledger, so that an upload and a removal never decide about one block at
once: a block that is used is never doomed, and a doomed one is never used again.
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


def enter(snapshot: Snapshot, stream: str, first: int, chunks: Sequence[tuple[str, int]]) -> list[Block]:
    """Give these (digest, length) their places. Returns the blocks that have yet to be written."""
    with _ledger_of(snapshot):
        stored = _ours(snapshot).filter(state=State.STORED, digest__in=dict(chunks))
        blocks = {block.digest: block for block in stored}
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
        place = ["snapshot", "stream", "position"]
        Use.objects.bulk_create(uses, update_conflicts=True, unique_fields=place, update_fields=["block"])
    return new


def confirm(snapshot: Snapshot, written: Collection[Block]) -> None:
    """Of two with the same content, the first to be stored stays, unless it has been found damaged."""
    with _ledger_of(snapshot):
        rivals = _ours(snapshot).filter(KEPT, digest__in=[block.digest for block in written])
        by_digest = {block.digest: block for block in rivals}
        for block in written:
            block.state = State.STORED
            if rival := by_digest.get(block.digest):
                loser, winner = (rival, block) if rival.state == State.DAMAGED else (block, rival)
                Use.objects.filter(block=loser).update(block=winner)
                loser.state = State.DOOMED
                Block.objects.filter(pk=loser.pk).update(state=State.DOOMED, payer=snapshot)
        Block.objects.bulk_update(written, ["state", "stored_bytes"])
        _follow_charges({rival.payer_id for rival in by_digest.values() if rival.state == State.DOOMED})
        if snapshot.troubled_since:
            snapshot.update_if_current(troubled_since=None)


def abandon_unconfirmed(snapshot: Snapshot) -> None:
    """What an earlier attempt was writing may be half there."""
    with _ledger_of(snapshot):
        snapshot.uses.filter(block__state=State.WRITING).delete()
        snapshot.blocks.filter(state=State.WRITING).update(state=State.DOOMED)


def release(snapshot: Snapshot) -> None:
    """Give each of its blocks to another snapshot that uses it, or if none does, doom it."""
    with _ledger_of(snapshot):
        snapshot.uses.all().delete()
        _hand_over(snapshot.blocks.all(), Use.objects.all())
        snapshot.blocks.update(state=State.DOOMED)


def move_charges_from_free(snapshot: Snapshot) -> None:
    """Charge each of the snapshot's blocks to a paid snapshot that uses it, if a free one has it now.

    Otherwise a named session that wakes often would never be charged for the files that it leaves unchanged.
    """
    with _ledger_of(snapshot):
        used = Block.objects.filter(KEPT, pk__in=snapshot.uses.values("block"))
        paid = Use.objects.filter(snapshot__state__in=(Snapshot.State.UPLOADING, Snapshot.State.READY))
        _hand_over(used.filter(payer__kept_for__in=KEPT_FOR_FREE), paid.exclude(BY_FREE_SNAPSHOT))


def report_damage(block: Block) -> bool:
    """No later snapshot will rely on it. False means that it has been replaced meanwhile."""
    with transaction.atomic():
        counters.lock(f"blocks/{block.organization_id}")
        return bool(Block.objects.filter(KEPT, pk=block.pk).update(state=State.DAMAGED))


def stored_bytes(snapshot: Snapshot) -> int:
    used = Block.objects.filter(pk__in=snapshot.uses.values("block"))
    return used.aggregate(total=Sum("stored_bytes", default=0))["total"]


@contextmanager
def _ledger_of(snapshot: Snapshot) -> Iterator[None]:
    with transaction.atomic():
        counters.lock(f"blocks/{snapshot.organization_id}")
        snapshot.lock_or_raise()
        yield


def _hand_over(blocks: QuerySet[Block], uses: QuerySet[Use]) -> None:
    """Charge each block that has one of these uses to the oldest of them: a ready, paid one first."""
    users = uses.filter(block=OuterRef("pk"))
    is_ready = Q(snapshot__state=Snapshot.State.READY)
    rank = Case(When(is_ready & ~BY_FREE_SNAPSHOT, then=0), When(is_ready, then=1), default=2)
    heir = Subquery(users.order_by(rank, "snapshot__created_at").values("snapshot")[:1])
    shared = blocks.filter(Exists(users))
    if payers := set(shared.values_list(heir, flat=True).distinct()):
        shared.update(payer=heir)
        _follow_charges(payers)


def _follow_charges(payers: Collection[str]) -> None:
    """What these are charged for has changed, by no arrow of their own."""
    for payer in Snapshot.objects.filter(pk__in=payers).select_for_update(no_key=True).order_by("pk"):
        payer.follow_rate(timezone.now())


def _ours(snapshot: Snapshot) -> QuerySet[Block]:
    return Block.objects.filter(organization=snapshot.organization_id)
