"""Outgoing email waits in a table, so that it commits with its cause and outlasts a mail server's outage."""

import logging
from collections.abc import Callable, Iterable
from datetime import timedelta
from typing import NamedTuple

from django.core.mail import EmailMessage
from django.utils import timezone

from kimo.core.db.connections import log_errors
from kimo.core.models import Email
from kimo.core.scheduling.controllers import enqueue_reconcile

GIVE_UP_AFTER = timedelta(days=3)

log = logging.getLogger(__name__)


class Attachment(NamedTuple):
    filename: str
    content: bytes
    content_type: str


attachment_makers: dict[str, Callable[[str], Attachment]] = {}
"""The function that makes the file for an object's id, by the prefix of such ids. Each app adds its own."""


def queue_mail(recipients: Iterable[str], subject: str, body: str, *, attached_id: str = "") -> None:
    """Store one message for each recipient, to be sent after the transaction commits.

    `attached_id` names an object whose file goes with it. Its prefix must be in `attachment_makers`.
    """
    columns = {"subject": subject, "body": body, "attached_id": attached_id}
    emails = Email.objects.bulk_create(Email(to=to, **columns) for to in recipients if to)
    if not emails:
        log.warning("No recipient has an email address: %s", subject)
    for email in emails:
        enqueue_reconcile("email", str(email.pk))


def send(email_id: str, actor: str) -> None:
    """Send a stored message and delete it. After a failure it stays for a retry, up to GIVE_UP_AFTER."""
    email = Email.objects.get(pk=email_id)
    message = EmailMessage(email.subject, email.body, to=[email.to])
    if email.attached_id:
        with log_errors(email.attached_id):  # The message links to the object, so it is of use by itself.
            message.attach(*attachment_makers[email.attached_id.partition("-")[0]](email.attached_id))
    try:
        message.send()
    except (OSError, ValueError) as error:
        log.warning("Could not send an email to %s: %s", email.to, error)
        if timezone.now() - email.created_at < GIVE_UP_AFTER:
            return
    email.delete()
