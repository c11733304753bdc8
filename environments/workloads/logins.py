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
    """Create a one-time login link to the workload's named port, or its first. Only a hash is stored."""
    base = workload.urls[workload.find_port(port).name]
    token, expires_at = secrets.token_urlsafe(32), timezone.now() + LIFETIME
    digest = crypto.digest(token)
    LoginLink.objects.create(digest=digest, workload_id=workload.route_id, actor=actor, expires_at=expires_at)
    return Login(f"{base}{PATH}?token={token}", expires_at)


def redeem(workload_id: str, token: str) -> str | None:
    """Use up a login link and return the actor who asked for it, or None if it is wrong, old or used."""
    digest = crypto.digest(token)
    links = LoginLink.objects.filter(digest=digest, workload_id=workload_id, expires_at__gt=timezone.now())
    link = links.first()
    return link.actor if link and links.delete()[0] else None
