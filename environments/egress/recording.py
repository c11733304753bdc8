"""Stores what the egress filters have refused."""

from collections import defaultdict
from collections.abc import Iterable
from contextlib import closing

from django.db import transaction

from environments.egress.models import EgressRefusal
from environments.kinds.sandboxes.models import Session
from environments.runtime import current
from environments.runtime.egress_filter.refusals import MAX_REFUSALS, Refusal, RefusalBuffer
from kimo.core.db.connections import connection_scope
from kimo.core.errors import Unavailable


def store(buffer: RefusalBuffer) -> None:
    """Move the buffer's refusals to their sessions. In an outage they stay, and Unavailable is raised.

    Those of other workloads are dropped.
    """
    by_owner = defaultdict[str, list[Refusal]](list)
    for refusal in buffer.take():
        by_owner[refusal.owner_id].append(refusal)
    try:
        with connection_scope():
            for owner_id in list(by_owner):
                _add(owner_id, by_owner[owner_id])
                del by_owner[owner_id]
    except Unavailable:
        buffer.add(refusal for refusals in by_owner.values() for refusal in refusals)
        raise


class NodeRefusals:
    """Takes its pods' refusals from the local node, which does not use the database."""

    def __init__(self) -> None:
        self._unstored = RefusalBuffer()

    def collect(self) -> None:
        """Store refusals as the node reports them, until it or the database fails. Raises Unavailable."""
        with closing(current.workloads().take_refusals()) as batches:  # type: ignore[attr-defined]
            for batch in batches:
                self._unstored.add(batch)
                if self._unstored:
                    store(self._unstored)


@transaction.atomic
def _add(session_id: str, refusals: Iterable[Refusal]) -> None:
    """Add the refusals to the session's, and keep only its latest MAX_REFUSALS."""
    # The lock makes the filter's replicas take turns.
    if not Session.objects.select_for_update(no_key=True).filter(pk=session_id).values_list("pk"):
        return
    stored = EgressRefusal.objects.filter(session_id=session_id)
    known = {(row.name, row.port, row.reason): row for row in stored}
    rows = []
    for new in refusals:
        row = EgressRefusal(session_id=session_id, name=new.name, port=new.port, reason=new.reason)
        row.count, row.first_at, row.last_at = new.count, new.first_at, new.last_at
        if old := known.get((new.name, new.port, new.reason)):
            row.count += old.count
            row.first_at, row.last_at = min(old.first_at, new.first_at), max(old.last_at, new.last_at)
        rows.append(row)
    EgressRefusal.objects.bulk_create(
        rows,
        update_conflicts=True,
        unique_fields=["session", "name", "port", "reason"],
        update_fields=["count", "first_at", "last_at"],
    )
    EgressRefusal.objects.filter(pk__in=stored.values("pk")[MAX_REFUSALS:]).delete()
