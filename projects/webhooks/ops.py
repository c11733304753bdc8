"""Retention, metrics and restore for events and webhooks."""

from collections.abc import Iterator
from datetime import datetime

from django.db import connection
from django.db.models import Exists, OuterRef, Q

from kimo.ops.metrics import Metric, Totals
from kimo.ops.restore import Restore, check_secret_key
from kimo.ops.retention import Rule, in_states, trace_rule
from projects.webhooks.models import EVENT_RETENTION, Delivery, Event, Webhook

# This is more sequence numbers than can have been used since a backup.
EVENTS_SKIPPED = 10**10

pending = Delivery.objects.filter(state=Delivery.State.PENDING)


def _match_old_deliveries(cutoff: datetime) -> Q:
    """Match the deliveries of events from before `cutoff` that have no delivery still pending."""
    return Q(~Exists(pending.filter(event=OuterRef("event"))), event__created_at__lt=cutoff)


def _match_old_events(cutoff: datetime) -> Q:
    """Match the events from before `cutoff` that have no deliveries left."""
    return Q(~Exists(Delivery.objects.filter(event=OuterRef("pk"))), created_at__lt=cutoff)


RETENTION_RULES = [
    Rule(Delivery, _match_old_deliveries, EVENT_RETENTION),
    Rule(Event, _match_old_events, EVENT_RETENTION),
    Rule(Webhook, in_states("deleted")),
    trace_rule(Webhook),
]


def database_metrics() -> Iterator[Metric]:
    yield Metric("deliveries_pending", "Webhook deliveries that have not ended.", "", [(pending.count(),)])


def redis_metrics(totals: Totals) -> Iterator[Metric]:
    ended = [(state, totals["changes", "delivery", state]) for state in ("succeeded", "failed")]
    yield Metric("deliveries", "Webhook deliveries that have ended.", "outcome", ended, "counter")


def after_restore(restore: Restore) -> Iterator[str]:
    """Skip ahead in the sequence of events, because receivers may drop a number they have passed."""
    with connection.cursor() as cursor:
        cursor.execute("SELECT setval('event_sequence', nextval('event_sequence') + %s)", [EVENTS_SKIPPED])
    return check_secret_key(Webhook, "sealed_secret")
