"""These run in the courier."""

from datetime import timedelta

from celery import shared_task
from django.utils import timezone

from billing.payments.models import Charge
from kimo.core.scheduling.tasks import postponed_by_outages

SOONEST, LATEST = timedelta(seconds=10), timedelta(hours=1)


@shared_task
def collect(charge_id: str) -> None:
    from billing.payments import collector

    with postponed_by_outages(charge_id):
        due = Charge.objects.filter(pk=charge_id, due_at__lte=(now := timezone.now()))
        if charge := due.select_related("invoice").first():
            # The longer it has taken, the longer the pause before the next try.
            pause = min(max(now - charge.created_at, SOONEST), LATEST)
            if due.update(due_at=now + pause):
                collector.collect(charge)
