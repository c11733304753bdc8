"""One-time links that let a browser into a private environment."""

import secrets
from datetime import timedelta

from django.utils import timezone

from environments.workspaces import addresses
from environments.workspaces.models import Environment, LoginLink
from kimo.core import crypto
from kimo.core.errors import InvalidTransition

PATH = "/.kimo/login"
LIFETIME = timedelta(minutes=5)


def issue(environment: Environment, port_name: str | None, *, actor: str) -> tuple[str, LoginLink]:
    if environment.state == Environment.State.DELETED:
        raise InvalidTransition("This environment has been deleted.")
    environment.project.admit()
    base = addresses.urls(environment)[addresses.find_port(environment, port_name).name]
    token, now = secrets.token_urlsafe(32), timezone.now()
    LoginLink.objects.filter(expires_at__lt=now).delete()
    link = LoginLink.objects.create(
        digest=crypto.digest(token), environment=environment, actor=actor, expires_at=now + LIFETIME
    )
    return f"{base}{PATH}?token={token}", link


def redeem(environment_id: str, token: str) -> str | None:
    """The actor who asked for the link, to whoever uses it first."""
    links = LoginLink.objects.filter(
        digest=crypto.digest(token), environment=environment_id, expires_at__gt=timezone.now()
    )
    link = links.first()
    return link.actor if link and links.delete()[0] else None
