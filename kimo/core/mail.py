"""Email waits in a table, so that it commits with its cause and outlasts a mail server that is down."""

import logging
from collections.abc import Iterable
from datetime import timedelta

from celery import shared_task
from django.core.mail import send_mail
from django.utils import timezone

from kimo.core.models import Email
from kimo.core.scheduling.tasks import enqueue, postponed_by_outages

RETRY_AFTER = timedelta(minutes=5)
GIVE_UP_AFTER = timedelta(days=3)

log = logging.getLogger(__name__)


def post(recipients: Iterable[str], subject: str, body: str) -> None:
    """Each gets a message of their own."""
    if not Email.objects.bulk_create(Email(to=to, subject=subject, body=body) for to in recipients if to):
        log.warning("Nobody has an email address to be told: %s", subject)
    enqueue(send_due)


@shared_task
def send_due() -> None:
    with postponed_by_outages("Email"):
        for email in Email.objects.filter(due_at__lte=timezone.now()):
            if Email.objects.filter(pk=email.pk, due_at=email.due_at).update(
                due_at=timezone.now() + RETRY_AFTER
            ):
                _send(email)


def _send(email: Email) -> None:
    try:
        send_mail(email.subject, email.body, None, [email.to])
    except (OSError, ValueError) as error:
        log.warning("Could not send an email to %s: %s", email.to, error)
        if timezone.now() - email.created_at < GIVE_UP_AFTER:
            return
    email.delete()
