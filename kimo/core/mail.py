"""Outgoing email waits in a table, so that it commits with its cause and outlasts a mail server's outage."""

import logging
from collections.abc import Iterable
from datetime import timedelta

from django.core.mail import send_mail
from django.utils import timezone

from kimo.core.models import Email
from kimo.core.scheduling.controllers import enqueue_reconcile

GIVE_UP_AFTER = timedelta(days=3)

log = logging.getLogger(__name__)


def queue_mail(recipients: Iterable[str], subject: str, body: str) -> None:
    """Store one message for each recipient, to be sent after the transaction commits."""
    emails = Email.objects.bulk_create(Email(to=to, subject=subject, body=body) for to in recipients if to)
    if not emails:
        log.warning("No recipient has an email address: %s", subject)
    for email in emails:
        enqueue_reconcile("email", str(email.pk))


def send(email_id: str, actor: str) -> None:
    """Send a stored message and delete it. After a failure it stays for a retry, up to GIVE_UP_AFTER."""
    email = Email.objects.get(pk=email_id)
    try:
        send_mail(email.subject, email.body, None, [email.to])
    except (OSError, ValueError) as error:
        log.warning("Could not send an email to %s: %s", email.to, error)
        if timezone.now() - email.created_at < GIVE_UP_AFTER:
            return
    email.delete()
