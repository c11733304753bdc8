"""The circuit breaker: it disables a webhook that keeps failing, and emails the organization's owners."""

from datetime import timedelta
from urllib.parse import urlsplit

from django.db.models import Q
from django.template.loader import render_to_string
from django.utils import timezone

from kimo.core import console_urls, mail
from projects.webhooks import lifecycle
from projects.webhooks.models import Delivery, Webhook

WINDOW = timedelta(hours=1)
MIN_ENDED = 5


def disable_if_failing(webhook: Webhook) -> None:
    """Disable the webhook if at least MIN_ENDED deliveries ended within WINDOW, and over half failed.

    Call this in the transaction that ends a delivery. Failures before it was last enabled do not count.
    """
    since = max(timezone.now() - WINDOW, webhook.changed_at)
    ended = webhook.deliveries.filter(is_counted=True, changed_at__gte=since)
    failures = ended.filter(state=Delivery.State.FAILED)
    failed = failures.count()
    if failed <= MIN_ENDED // 2 or not webhook.enabled:
        return
    total = failed + ended.filter(state=Delivery.State.SUCCEEDED).count()
    if total < MIN_ENDED or failed <= total / 2:
        return
    reason = f"{failed} of the {total} deliveries that ended in the last hour failed"
    is_unchanged = Q(changed_at=webhook.changed_at)
    if webhook.transition_to(Webhook.disable, is_unchanged, reason=reason, actor="breaker"):
        lifecycle.make_pending_due(webhook)
        _email_owners(webhook, failures.latest("changed_at").reason)


def _email_owners(webhook: Webhook, last_error: str) -> None:
    """Email the organization's owners that the webhook is disabled, and how to replay what it missed."""
    host = urlsplit(webhook.url).hostname  # The rest of the URL may contain a token.
    context = {
        "webhook": webhook,
        "host": host,
        "last_error": last_error,
        "url": console_urls.object_url(webhook),
    }
    body = render_to_string("email/webhook_disabled.txt", context)
    mail.queue_mail(webhook.organization.get_owner_emails(), f"Kimo disabled your webhook to {host}", body)
