"""Retention, metrics and restore for the tables of Kimo's core and of Django."""

from collections.abc import Iterator
from datetime import timedelta

from django.contrib.admin.models import LogEntry
from django.contrib.sessions.models import Session

from kimo.core.models import Email, IdempotentRequest, ThrottleCounter
from kimo.ops.metrics import Metric
from kimo.ops.restore import Restore
from kimo.ops.retention import Rule, older_than

RETENTION_RULES = [
    Rule(LogEntry, older_than("action_time")),
    Rule(Session, older_than("expire_date"), timedelta()),
    Rule(IdempotentRequest, older_than("created_at"), timedelta(days=1)),
    Rule(ThrottleCounter, older_than("lapses_at"), timedelta()),
]


def database_metrics() -> Iterator[Metric]:
    yield Metric("emails_pending", "Messages that have yet to be sent.", "", [(Email.objects.count(),)])


def after_restore(restore: Restore) -> None:
    """Log everyone out of the console, since a login may have been ended after the backup."""
    Session.objects.all().delete()
