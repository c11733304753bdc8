"""Finds the events that a webhook has missed."""

import re
from datetime import datetime, timedelta

from django.db.models import Exists, OuterRef, Q, QuerySet
from django.utils import timezone

from projects.webhooks.models import EVENT_RETENTION, PING, Delivery, Event, Webhook

MAX_PERIODS = 100
# Other transactions still see a webhook as disabled between the time of its enabling and that commit.
COMMIT_MARGIN = timedelta(seconds=5)


def find_missed(webhook: Webhook, since: datetime | None = None) -> QuerySet[Event]:
    """Return the events that the webhook subscribes to, and that have no pending or successful delivery.

    These are the events from while it was disabled, and those whose deliveries have failed. With `since`,
    they are all such events from that time on, even from before it was created or subscribed to them.
    """
    oldest = timezone.now() - EVENT_RETENTION
    events = _find_subscribed(webhook).filter(created_at__gte=max(since or oldest, oldest))
    if since is None:
        failed = webhook.deliveries.filter(state=Delivery.State.FAILED).values("event")
        unsent = Event.objects.filter(_while_disabled(webhook, oldest), organization=webhook.organization_id)
        events = events.filter(pk__in=failed.union(unsent.values("pk")))
    sent = webhook.deliveries.filter(event=OuterRef("pk")).exclude(state=Delivery.State.FAILED)
    return events.filter(~Exists(sent))


def _find_subscribed(webhook: Webhook) -> QuerySet[Event]:
    """Return the events for which `Webhook.subscribes_to` and `Webhook.may_receive` are both true."""
    types = "|".join(".*".join(map(re.escape, pattern.split("*"))) for pattern in webhook.events)
    events = Event.objects.filter(organization=webhook.organization_id, type__regex=f"^({types})$")
    events = events.exclude(Q(subject=webhook.pk) | Q(type=PING))
    if webhook.project_id:
        events = events.filter(project=webhook.project_id)
    return webhook.user_scope.restrict(events) if webhook.user_id else events


def _while_disabled(webhook: Webhook, oldest: datetime) -> Q:
    """Return the condition that an event was created while the webhook was disabled, from `oldest` on.

    Only the latest MAX_PERIODS periods count, which bounds the size of the query.
    """
    is_disabled = webhook.state == Webhook.State.DISABLED
    condition = Q(created_at__gte=webhook.changed_at) if is_disabled else Q(pk__in=[])
    latest = webhook.trace.filter(at__gte=oldest).reverse()[: 2 * MAX_PERIODS]
    changes = list(latest.values_list("source", "at"))
    earlier_times = [at for _, at in changes[1:]] + [oldest] * (len(changes) < 2 * MAX_PERIODS)
    for (source, ended_at), started_at in zip(changes, earlier_times, strict=False):
        if source == Webhook.State.DISABLED:
            condition |= Q(created_at__range=(started_at, ended_at + COMMIT_MARGIN))
    return condition
