"""Links that let a person choose their password.

An owner can add anybody's address, so a link goes to that address or to staff, and never to an owner.
"""

from contextlib import suppress
from datetime import timedelta
from typing import Any

from django.conf import settings
from django.contrib.auth.models import User
from django.contrib.auth.tokens import default_token_generator
from django.template.loader import render_to_string
from django.urls import reverse
from django.utils.http import urlsafe_base64_encode

from kimo.core import mail
from kimo.core.db import throttle
from kimo.core.errors import Forbidden
from projects.models import Member

MOST_MAILS_AN_HOUR = 5


def link_for(member: Member) -> str:
    """For staff to hand over. Whoever asks them for it must gain no more than this one membership."""
    if member.user.is_staff or member.user.memberships.count() > 1:
        raise Forbidden("This person is staff, or in another organization too. Set their password in Users.")
    return _link(member.user)


def invite(member: Member) -> None:
    link = "" if member.user.has_usable_password() else _link(member.user)
    context = {"member": member, "link": link, "console": _address("admin:index")}
    _post(member.user, "invitation", "You have been added to an organization in Kimo", context)


def mail_link(email: str) -> None:
    """Whether the address is known is not given away."""
    for user in User.objects.filter(email__iexact=email):
        _post(user, "password", "Choose your password for Kimo", {"link": _link(user)})


def _link(user: User) -> str:
    """It works once, and until PASSWORD_RESET_TIMEOUT."""
    token = default_token_generator.make_token(user)
    return _address("admin:choose_password", urlsafe_base64_encode(str(user.pk).encode()), token)


def _address(view: str, *args: str) -> str:
    """Never from a request's Host, which its sender chooses."""
    return settings.PUBLIC_URL.geturl() + reverse(view, args=args)


def _post(user: User, letter: str, subject: str, context: dict[str, Any]) -> None:
    if not (settings.HAS_MAIL_SERVER and user.is_active):  # With no server, the link would go to the log.
        return
    with suppress(throttle.Throttled):
        throttle.take([throttle.Limit(f"mail/{letter}/{user.pk}", MOST_MAILS_AN_HOUR, timedelta(hours=1))])
        mail.queue_mail(
            [user.email], subject, render_to_string(f"email/{letter}.txt", {**context, "user": user})
        )
