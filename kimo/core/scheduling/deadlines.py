"""Work that is due is a time in a row, `due_at`. A task only hurries it along."""

from datetime import datetime, timedelta
from typing import Any

from django.db import transaction
from django.db.models import Q, QuerySet
from django.utils import timezone

LEASE = timedelta(seconds=3)
RECHECK = timedelta(seconds=5)
MOST_PER_TICK = 500


def soon() -> datetime:
    """When the tick takes over work that its task or its process did not finish."""
    return timezone.now() + LEASE


def claim_due(rows: QuerySet) -> set[str]:
    """The ids of those that are due. They come due again soon, unless the work gets done."""
    due = rows.filter(due_at__lte=timezone.now()).order_by("due_at").values_list("pk", flat=True)
    ids = set(due[:MOST_PER_TICK])
    if ids:  # Most ticks find nothing, and need no transaction.
        with transaction.atomic():
            ids = set(due.filter(pk__in=ids).select_for_update(skip_locked=True, no_key=True))
            rows.filter(pk__in=ids).update(due_at=soon())
    return ids


def reschedule(row: Any, *, is_settled: bool, after: timedelta = RECHECK) -> None:
    """End a reconcile. Whoever changed the deadline meanwhile has left more to do, and theirs stands."""
    read, due_at = row.due_at, None if is_settled else timezone.now() + after
    if due_at != read:
        # Another reconcile, which saw the pods a moment sooner, may have found nothing left to do.
        cleared = Q(due_at=None, state=row.state)
        type(row)._default_manager.filter(Q(due_at=read) | cleared, pk=row.pk).update(due_at=due_at)
