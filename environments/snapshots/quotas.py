"""Counts snapshots against storage quotas: each block once, whether or not it is charged for."""

from django.db.models import Sum

from environments.snapshots.models import HAS_BLOCKS, Snapshot
from projects.quotas import Consumer, consumers

consumers.append(Consumer(Snapshot.objects.filter(HAS_BLOCKS), Sum("own_bytes")))
