"""These run in the porter, since closing a period may take seconds."""

import logging
import threading
from collections import defaultdict
from collections.abc import Callable
from datetime import timedelta
from functools import partial

from celery import shared_task
from django.db import transaction
from django.utils import timezone

from billing import lifecycle, rating, signals
from billing.models import Invoice, Stretch
from kimo.core.scheduling.tasks import postponed_by_outages
from projects.models import hold_organization

# Storage is added up often while it is new and someone may be looking, and seldom after that.
NEW_FOR, WHILE_NEW, LATER = timedelta(minutes=10), timedelta(seconds=3), timedelta(minutes=5)
MOST_PER_ROUND = 2000

log = logging.getLogger(__name__)
_round = threading.Lock()


@shared_task
def keep_books() -> None:
    if not _round.acquire(blocking=False):  # A second round would only wait for the rows of the first.
        return
    try:
        with postponed_by_outages("Bookkeeping"):
            for name, work in _due():
                _isolated(name, work)
            signals.books_kept.send_robust(None)
    finally:
        _round.release()


def _due() -> list[tuple[str, Callable[[], None]]]:
    stretches = Stretch.objects.filter(due_at__lte=timezone.now()).order_by("due_at")[:MOST_PER_ROUND]
    invoices = Invoice.objects.filter(due_at__lte=timezone.now()).order_by("due_at")[:MOST_PER_ROUND]
    by_organization = defaultdict(list)
    for stretch_id, organization_id in stretches.values_list("pk", "organization"):
        by_organization[organization_id].append(stretch_id)
    return [
        *((owner, partial(_settle, owner, ids)) for owner, ids in by_organization.items()),
        *((invoice.pk, partial(lifecycle.catch_up, invoice)) for invoice in invoices),
    ]


def _isolated(name: str, work: Callable[[], None]) -> None:
    """One organization's trouble must not keep the others' books from being kept."""
    try:
        with postponed_by_outages(name):
            work()
    except Exception:
        log.exception("The books of %s could not be kept", name)


@transaction.atomic
def _settle(organization_id: str, ids: list[int]) -> None:
    organization, now = hold_organization(organization_id), timezone.now()
    # One that an arrow holds stays due, and an arrow never waits for more than this one batch.
    stretches = list(Stretch.objects.filter(pk__in=ids).select_for_update(skip_locked=True, no_key=True))
    rating.settle(organization, stretches)
    held = Stretch.objects.filter(pk__in=[each.pk for each in stretches])
    held.filter(ended_at__isnull=False).update(due_at=None)
    held.filter(ended_at=None, started_at__gt=now - NEW_FOR).update(due_at=now + WHILE_NEW)
    held.filter(ended_at=None, started_at__lte=now - NEW_FOR).update(due_at=now + LATER)
