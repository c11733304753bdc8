"""Retention and restore for keys and projects."""

from collections.abc import Iterator
from datetime import timedelta

from django.conf import settings
from django.utils import timezone

from kimo.ops.restore import Restore
from kimo.ops.retention import Rule, older_than, trace_rule
from projects.models import ApiKey, Organization, Project

MIN_GRACE_AFTER_RESTORE = timedelta(days=1)
RETENTION_RULES = [
    Rule(ApiKey, older_than("revoked_at")),
    Rule(ApiKey, older_than("expires_at")),
    trace_rule(Project),
]


def after_restore(restore: Restore) -> Iterator[str]:
    """Begin each deletion's grace period anew, as it may have been cancelled, and yield a note for each."""
    delete_at = timezone.now() + max(timedelta(seconds=settings.DELETION_GRACE_S), MIN_GRACE_AFTER_RESTORE)
    for model in (Organization, Project):
        scheduled = model.objects.filter(delete_at__isnull=False, deleted_at=None)
        scheduled.update(delete_at=delete_at, due_at=delete_at)
        for each in scheduled:
            yield f"{each.pk} will be deleted on {delete_at:%Y-%m-%d}. Undelete it if that was cancelled."
