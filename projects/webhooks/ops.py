"""Retention, metrics and restore for events and webhooks."""

from collections.abc import Iterator
from contextlib import suppress
from datetime import datetime
from typing import Any

from django.db import connection
from django.db.models import Exists, OuterRef, Q, QuerySet

from kimo.core.errors import InvalidTransition
from kimo.ops.metrics import Metric, Totals
from kimo.ops.restore import Restore, check_secret_key
from kimo.ops.retention import Rule, delete_all, in_states, trace_rule
from projects.models import Organization, Project
from projects.webhooks import lifecycle
from projects.webhooks.models import AUDIT_RETENTION, EVENT_RETENTION, Delivery, Event, Webhook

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
    Rule(Event, lambda cutoff: _match_old_events(cutoff) & Q(is_audit=False), EVENT_RETENTION),
    Rule(Event, _match_old_events, AUDIT_RETENTION),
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


def purge_project(project: Project, actor: str) -> bool:
    """Delete the project's webhooks and events, but not the audit events."""
    return _purge(Webhook.objects.filter(project=project), actor, project=project)


def purge_organization(organization: Organization, actor: str) -> bool:
    return _purge(organization.webhooks.all(), actor, organization=organization)


def _purge(webhooks: QuerySet[Webhook], actor: str, **owner: Any) -> bool:
    """Delete the webhooks, and the owner's events that are not audit events. Returns whether all are gone."""
    for webhook in webhooks.exclude(state=Webhook.State.DELETED):
        with suppress(InvalidTransition):
            lifecycle.delete_webhook(webhook, actor=actor)
    events = Event.objects.filter(is_audit=False, **owner)
    return (
        delete_all(Delivery, webhook__in=webhooks)
        and delete_all(Delivery, event__in=events)
        and delete_all(Webhook, **owner)
        and delete_all(Event, is_audit=False, **owner)
    )
