"""Counts volumes against storage quotas, at their full size."""

from django.db.models import Sum

from environments.volumes.models import LIVE, Volume
from projects.quotas import Consumer, QuotaUse, consumers

consumers.append(
    Consumer(Volume.objects.filter(LIVE), Sum("size_gib"), lambda group, gib: QuotaUse(storage_gib=gib))
)
