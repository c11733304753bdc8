"""Counts run output against storage quotas."""

from django.db.models import Sum

from environments.runs.models import RunOutputTotal
from projects.quotas import Consumer, consumers

consumers.append(
    Consumer(RunOutputTotal.objects.all(), Sum("size_bytes"), organization="project__organization")
)
