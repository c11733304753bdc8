"""Counts spares against their organization's quota. They are in no project until they are claimed."""

from django.db.models import Count, F, Value

from environments.pools.models import Spare
from environments.workloads import sizes
from projects.quotas import Consumer, consumers

_kept = Spare.objects.exclude(state=Spare.State.DROPPED)
consumers.append(
    Consumer(
        _kept, Count("*"), sizes.count_use, F("pool__template"), "pool__template__organization", Value("")
    )
)
