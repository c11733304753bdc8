"""Logins, which let a browser into a private workload, and the one-time links that begin them.

Each port has a host of its own, and so needs a cookie of its own. A link therefore leads through the hosts of
all ports, with a new link for each, before it ends at the page.
"""

import secrets
from collections.abc import Collection
from datetime import datetime, timedelta
from typing import NamedTuple
from urllib.parse import urlencode

from django.contrib.auth.models import User
from django.db import transaction
from django.db.models import Q
from django.utils import timezone

from environments.workloads import kinds
from environments.workloads.models import LoginLink, Workload, WorkloadLogin
from kimo.core import crypto
from projects.access import MinRole, Scope
from projects.keys import get_usable_keys

PATH = "/.kimo/login"
LINK_LIFETIME = timedelta(minutes=5)
LOGIN_LIFETIME = timedelta(hours=12)


class Login(NamedTuple):
    url: str
    expires_at: datetime


class Redeemed(NamedTuple):
    login: WorkloadLogin
    next_url: str
    hosts_left: int


@transaction.atomic
def issue(workload: Workload, scope: Scope, origin: str, path: str = "/") -> Login:
    """Create a login to the workload, and return a link that ends at `path` of `origin`, one of its URLs."""
    user = User.objects.filter(pk=scope.user_id).first() if scope.user_id else None
    login = WorkloadLogin.objects.create(
        workload_id=workload.route_id,
        key_id=scope.key_id,
        user=user,
        password_digest=crypto.digest(user.password) if user else "",
        session_id=scope.session_key,
        expires_at=timezone.now() + LINK_LIFETIME + LOGIN_LIFETIME,
    )
    others = [each for each in workload.urls.values() if each != origin]
    return _create_link(login, origin, [*others, origin + path], path)


def issue_for_port(workload: Workload, scope: Scope, port: str | None) -> Login:
    """Create a login, and return a link to the workload's named port or its first. Raises Invalid if none."""
    return issue(workload, scope, workload.urls[workload.find_port(port).name])


def redeem(workload_id: str, token: str) -> Redeemed | None:
    """Use up a link, and return its login and where to go next, or None if it is wrong, old or used."""
    links = LoginLink.objects.filter(digest=crypto.digest(token), expires_at__gt=timezone.now())
    link = links.filter(login__workload_id=workload_id).select_related("login").first()
    if not (link and links.delete()[0]):
        return None
    first, *rest = link.remaining
    return Redeemed(link.login, _create_link(link.login, first, rest).url if rest else first, len(rest))


def get_scopes(login_ids: Collection[str]) -> dict[str, Scope]:
    """Return the present scope of each of these logins that is still valid, by its id."""
    now = timezone.now()
    has_session = Q(session=None) | Q(session__expire_date__gt=now)
    rows = WorkloadLogin.objects.filter(has_session, pk__in=login_ids, expires_at__gt=now)
    logins = list(rows.prefetch_related("user__memberships"))
    keys = get_usable_keys().in_bulk([login.key_id for login in logins if login.key_id])
    scopes = {}
    for login in logins:
        if login.user and login.password_digest != crypto.digest(login.user.password):
            continue
        if login.key_id in keys:
            scopes[login.pk] = Scope.for_key(keys[login.key_id])
        elif login.user and not login.key_id:
            scopes[login.pk] = scope_for_entry(login.user, login.workload_id)
    return {login_id: scope for login_id, scope in scopes.items() if not scope.is_empty}


def scope_for_entry(user: User, workload_id: str, session_key: str | None = None) -> Scope:
    """Return the user's scope for entering a workload. Staff need the permission to change its kind."""
    scope, opts = Scope.for_user(user, session_key), kinds.find_by_id(workload_id).rows.model._meta
    is_allowed = scope.staff and user.has_perm(f"{opts.app_label}.change_{opts.model_name}")
    return scope if is_allowed else scope.with_role(MinRole.USER)


def end_key_logins(user: User) -> None:
    """End the logins that the user's keys have made, since any may be in the browser that has logged out."""
    WorkloadLogin.objects.filter(user=user, session=None).delete()


def _create_link(login: WorkloadLogin, origin: str, remaining: list[str], path: str = "/") -> Login:
    """Create and return a link at `origin`, of which only a hash is stored. Once used, it leads to `path`."""
    token, expires_at = secrets.token_urlsafe(32), timezone.now() + LINK_LIFETIME
    LoginLink.objects.create(
        digest=crypto.digest(token), login=login, remaining=remaining, expires_at=expires_at
    )
    query = {"token": token} if path == "/" else {"next": path, "token": token}
    return Login(f"{origin}{PATH}?{urlencode(query)}", expires_at)
