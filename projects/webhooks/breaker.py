"""Switches off a webhook that keeps failing, and tells the organization's owners."""

from datetime import timedelta
from urllib.parse import urlsplit

from django.conf import settings
from django.db.models import Q
from django.template.loader import render_to_string
from django.utils import timezone

from kimo.core import mail
from projects.webhooks import lifecycle
from projects.webhooks.models import Delivery, Webhook

WINDOW = timedelta(hours=1)
FEWEST_ENDED = 5


def review(webhook: Webhook) -> None:
    """In the transaction that ended a delivery. What failed before it was last enabled is forgiven."""
    since = max(timezone.now() - WINDOW, webhook.changed_at)
    ended = webhook.deliveries.filter(counts=True, changed_at__gte=since)
    failures = ended.filter(state=Delivery.State.FAILED)
    failed = failures.count()
    if failed <= FEWEST_ENDED // 2 or not webhook.enabled:
        return
    total = failed + ended.filter(state=Delivery.State.SUCCEEDED).count()
    if total < FEWEST_ENDED or failed <= total / 2:
        return
    reason = f"{failed} of the {total} deliveries that ended in the last hour failed"
    if webhook.transition_to(
        Webhook.disable, Q(changed_at=webhook.changed_at), reason=reason, actor="breaker"
    ):
        lifecycle.hurry_pending(webhook)
        _tell_owners(webhook, failures.latest("changed_at").reason)


def _tell_owners(webhook: Webhook, last_error: str) -> None:
    missed = webhook.deliveries.filter(state=Delivery.State.FAILED).earliest("event__created_at").event
    host = urlsplit(webhook.url).hostname  # The rest may hold a token.
    context = {
        "webhook": webhook,
        "host": host,
        "last_error": last_error,
        "since": f"{missed.created_at:%Y-%m-%dT%H:%M:%SZ}",
        "address": f"{settings.PUBLIC_URL.geturl()}/api/v1/webhooks/{webhook.pk}",
    }
    mail.queue_mail(
        webhook.organization.owners_emails(),
        f"Kimo has switched off your webhook to {host}",
        render_to_string("email/webhook_disabled.txt", context),
    )
