"""A row that needs work has a time in its `due_at` column, so a task that is lost only delays that work."""

from datetime import datetime, timedelta
from typing import Any

from django.db import transaction
from django.db.models import Q, QuerySet
from django.utils import timezone

CLAIM_TIMEOUT = timedelta(seconds=3)
REQUEUE_AFTER = timedelta(seconds=5)
MAX_PER_TICK = 500


def due_soon() -> datetime:
    """Return a `due_at` that leaves a queued task time to do the work, before the tick queues it again."""
    return timezone.now() + CLAIM_TIMEOUT


def due(rows: QuerySet) -> QuerySet:
    """Return those of the rows whose `due_at` has passed, the most overdue first."""
    return rows.filter(due_at__lte=timezone.now()).order_by("due_at")


@transaction.atomic
def claim_due(rows: QuerySet, until: datetime, key: str = "pk") -> set[str]:
    """Postpone the due rows to `until` and return their `key` values. Of two callers, one gets each row."""
    locked = due(rows).select_for_update(skip_locked=True, no_key=True)
    keys = dict(locked.values_list("pk", key)[:MAX_PER_TICK])
    rows.filter(pk__in=keys).update(due_at=until)
    return set(map(str, keys.values()))


def reschedule(row: Any, *, is_settled: bool, after: timedelta = REQUEUE_AFTER) -> None:
    """End a reconcile: clear the row's `due_at` if it is settled, and otherwise make it due `after` from now.

    A `due_at` that another writer has set since the row was read is kept, because it stands for more work.
    """
    read, due_at = row.due_at, None if is_settled else timezone.now() + after
    if due_at != read:
        # Another reconcile, which saw the pods a moment sooner, may have found nothing left to do.
        cleared = Q(due_at=None, state=row.state)
        type(row)._default_manager.filter(Q(due_at=read) | cleared, pk=row.pk).update(due_at=due_at)
