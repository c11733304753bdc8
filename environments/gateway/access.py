"""Who may reach a workload. Access is checked again at each tick, for as long as an exchange lasts."""

from collections.abc import Collection
from functools import lru_cache
from typing import NamedTuple

from django.conf import settings
from django.core import signing
from django.db.models import Q

from environments.gateway import origins
from environments.gateway.cache import CacheEntry
from environments.gateway.request import CROSS_SITE_COOKIE, LOGIN_COOKIE, TRAFFIC_TOKEN_HEADER, Request
from environments.gateway.targets import RouteTarget
from environments.workloads import access_tokens, logins
from environments.workloads.access_tokens import TokenPurpose
from environments.workloads.models import WorkloadLogin
from kimo.core import crypto
from kimo.core.errors import Forbidden, NotFound, Unauthenticated
from projects.access import Scope
from projects.keys import get_usable_keys, record_use

DIGEST, KEY_ID = "digest:", "key:"
COOKIE_SALT = "kimo.login"
NO_SUCH_HOST = "Nothing is at this address."


class Admission(NamedTuple):
    """The cache entries that decide a request's access. They follow the database, so access can lapse."""

    route: CacheEntry[RouteTarget]
    credential: CacheEntry[Scope] | None

    @property
    def scope(self) -> Scope | None:
        """Who is visiting, as far as the target is private and the credential still valid."""
        return self.credential.value if self.credential else None

    def check(self) -> RouteTarget:
        """Mark both entries as used, and return the route's current target.

        Raises a KimoError if the target is gone, the credential does not cover it, or its project is halted.
        """
        target, scope = self.route.value, self.scope
        self.route.unused_refreshes = 0
        if self.credential:
            self.credential.unused_refreshes = 0
        if target is None:
            raise NotFound(NO_SUCH_HOST)
        if not target.public:
            if scope is None and target.has_traffic_token:
                raise Forbidden(
                    "This sandbox is private. Send its E2B-Traffic-Access-Token, or a Kimo-Token."
                )
            if scope is None:
                raise Unauthenticated(
                    f"This {target.kind} is private. Open it in a browser, or send a key as Kimo-Token."
                )
            if not scope.covers(target.organization, target.project, target.people):
                raise NotFound(NO_SUCH_HOST)
        if target.halt_reason:
            raise target.halt_reason.as_error()
        return target


def read_credential(request: Request, target: RouteTarget) -> str | None:
    """Return the `load_scopes` key for the request's key, or its token or login for the target, or None.

    Raises Forbidden if a page of another workload or site has sent the login cookie.
    """
    if token := request.managed.get(b"kimo-token"):
        return DIGEST + crypto.digest(token.decode(errors="replace"))
    if token := request.managed.get(TRAFFIC_TOKEN_HEADER):
        key_id = access_tokens.verify(TokenPurpose.TRAFFIC, target.id, token.decode(errors="replace"))
        return key_id and KEY_ID + key_id
    for name, cookie in request.login_cookies()[:4]:
        target_id, login_id = _unsign_cookie(cookie)
        if target_id == target.id and (name == LOGIN_COOKIE or origins.is_from_own_page(request)):
            check_origin(request, target)
            return login_id
    return None


def check_origin(request: Request, target: RouteTarget) -> None:
    if origins.is_from_foreign_page(request):
        raise Forbidden(f"A login works only for pages of the {target.kind} itself.")


def load_scopes(credentials: Collection[str]) -> dict[str, Scope]:
    """Return the scope of each credential that is still valid: a login's id, or a key's DIGEST or KEY_ID."""
    digests = [name.removeprefix(DIGEST) for name in credentials if name.startswith(DIGEST)]
    key_ids = [name.removeprefix(KEY_ID) for name in credentials if name.startswith(KEY_ID)]
    record_use(keys := list(get_usable_keys().filter(Q(digest__in=digests) | Q(pk__in=key_ids), only="")))
    scopes = {name: Scope.for_key(key) for key in keys for name in (DIGEST + key.digest, KEY_ID + key.pk)}
    login_ids = [name for name in credentials if not name.startswith((DIGEST, KEY_ID))]
    return {name: scopes[name] for name in credentials if name in scopes} | logins.get_scopes(login_ids)


def make_login_cookies(login: WorkloadLogin) -> list[str]:
    """Return the Set-Cookie values that give the browser the login on the requested host."""
    value = signing.dumps([login.workload_id, login.pk], salt=COOKIE_SALT)
    common = f"{value}; Max-Age={logins.LOGIN_LIFETIME.total_seconds():.0f}; Path=/; HttpOnly"
    secure = "; Secure" if settings.PUBLIC_URL.scheme == "https" else ""
    cookies = [f"{LOGIN_COOKIE}={common}; SameSite=Lax{secure}"]
    if "." not in settings.DOMAIN:  # Under `localhost`, each port's host is a site of its own.
        cookies.append(f"{CROSS_SITE_COOKIE}={common}; SameSite=None; Secure")
    return cookies


@lru_cache(1024)
def _unsign_cookie(value: str) -> tuple[str, str]:
    """Return the workload's id and the login's id in a cookie, both empty if its signature is wrong."""
    try:
        return tuple(signing.loads(value, salt=COOKIE_SALT))
    except signing.BadSignature:
        return "", ""
