"""One-time links that let a browser into a private workload."""

import secrets
from datetime import datetime, timedelta
from typing import NamedTuple

from django.utils import timezone

from environments.workloads.models import LoginLink, Workload
from kimo.core import crypto

PATH = "/.kimo/login"
LIFETIME = timedelta(minutes=5)


class Login(NamedTuple):
    url: str
    expires_at: datetime


def issue(workload: Workload, port: str | None, *, actor: str) -> Login:
    base = workload.urls[workload.find_port(port).name]
    token, now = secrets.token_urlsafe(32), timezone.now()
    link = LoginLink.objects.create(
        digest=crypto.digest(token), workload_id=workload.route_id, actor=actor, expires_at=now + LIFETIME
    )
    return Login(f"{base}{PATH}?token={token}", link.expires_at)


def redeem(workload_id: str, token: str) -> str | None:
    """The actor who asked for the link, to whoever uses it first."""
    links = LoginLink.objects.filter(
        digest=crypto.digest(token), workload_id=workload_id, expires_at__gt=timezone.now()
    )
    link = links.first()
    return link.actor if link and links.delete()[0] else None
