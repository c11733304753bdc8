"""Counts the uploads of `copy` steps against their organization's storage quota."""

from django.db.models import Sum, Value

from environments.compat.e2b.templates.models import CopiedFiles
from projects.quotas import Consumer, consumers

consumers.append(Consumer(CopiedFiles.objects.all(), Sum("size_bytes"), project=Value("")))
