"""Links that let a person choose their password.

An owner can add anybody's address, so a link goes to that address or to staff, and never to an owner.
"""

from contextlib import suppress
from datetime import timedelta
from typing import Any

from allauth.socialaccount.models import SocialAccount
from django.conf import settings
from django.contrib.auth.models import User
from django.contrib.auth.tokens import default_token_generator
from django.db.models import Q
from django.template.loader import render_to_string
from django.utils.http import urlsafe_base64_encode

from kimo.core import console_urls, mail
from kimo.core.db import throttle
from kimo.core.errors import Forbidden
from projects.models import Member

MAX_MAILS_PER_HOUR = 5


def make_link_for_staff(member: Member) -> str:
    """Return a password link for staff to hand to the member.

    Raises Forbidden if the link would give access to more than this one membership.
    """
    if member.user.is_staff or member.user.memberships.count() > 1:
        raise Forbidden("This person is staff, or in another organization too. Set their password in Users.")
    return _make_link(member.user)


def send_invitation(member: Member) -> None:
    """Email a new member the console's address, and a password link if they cannot log in yet."""
    can_log_in = member.user.has_usable_password() or SocialAccount.objects.filter(user=member.user).exists()
    link = "" if can_log_in else _make_link(member.user)
    context = {"member": member, "link": link, "console": console_urls.view_url("admin:index")}
    _send_email(member.user, "invitation", "You have been added to an organization in Kimo", context)


def send_password_link(email: str) -> None:
    """Email a password link to each user with this address, without revealing whether there is one."""
    # A password would outlast the removal of someone who has only ever signed in through the provider.
    provider_only = Q(socialaccount__isnull=False, password__startswith="!")
    for user in User.objects.filter(email__iexact=email).exclude(provider_only):
        _send_email(user, "password", "Choose your password for Kimo", {"link": _make_link(user)})


def _make_link(user: User) -> str:
    """Return a URL for choosing the user's password. It works once, until PASSWORD_RESET_TIMEOUT."""
    token = default_token_generator.make_token(user)
    return console_urls.view_url("admin:choose_password", urlsafe_base64_encode(str(user.pk).encode()), token)


def _send_email(user: User, template: str, subject: str, context: dict[str, Any]) -> None:
    """Queue an email from a template, unless there is no mail server or the user is inactive or throttled."""
    if not (settings.HAS_MAIL_SERVER and user.is_active):  # With no server, the link would go to the log.
        return
    with suppress(throttle.Throttled):
        throttle.count_attempt(
            [throttle.Limit(f"mail/{template}/{user.pk}", MAX_MAILS_PER_HOUR, timedelta(hours=1))]
        )
        body = render_to_string(f"email/{template}.txt", {**context, "user": user})
        mail.queue_mail([user.email], subject, body)
