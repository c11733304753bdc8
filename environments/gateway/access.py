"""Who may reach a workload. Access is checked again at each tick, for as long as an exchange lasts."""

import time
from collections.abc import Collection
from functools import lru_cache
from typing import NamedTuple

from django.conf import settings
from django.core import signing

from environments.gateway.cache import CacheEntry
from environments.gateway.request import LOGIN_COOKIE, Request
from environments.gateway.targets import RouteTarget
from kimo.core import crypto
from kimo.core.errors import Forbidden, NotFound, Unauthenticated
from projects.access import Scope, get_scopes, get_usable_keys

LOGIN_TTL_S = 12 * 3600
NO_SUCH_HOST = "Nothing is at this address."


class Admission(NamedTuple):
    """The cache entries that decide a request's access. They follow the database, so access can lapse."""

    route: CacheEntry[RouteTarget]
    credential: CacheEntry[Scope] | None

    def check(self) -> RouteTarget:
        """Mark both entries as used, and return the route's current target.

        Raises a KimoError if the target is gone, the credential does not cover it, or its project is halted.
        """
        target, scope = self.route.value, self.credential.value if self.credential else None
        self.route.unused_refreshes = 0
        if self.credential:
            self.credential.unused_refreshes = 0
        if target is None:
            raise NotFound(NO_SUCH_HOST)
        if not target.public:
            if scope is None:
                raise Unauthenticated(
                    f"This {target.kind} is private. Open it with a login link, or send a key as Kimo-Token."
                )
            if not scope.covers(target.organization, target.project):
                raise NotFound(NO_SUCH_HOST)
        if target.halt_reason:
            raise target.halt_reason.as_error()
        return target


def read_credential(request: Request, target: RouteTarget) -> str | None:
    """Return the `load_scopes` key for the request's Kimo-Token or its login to the target, if it has either.

    Raises Forbidden if a page of another origin has sent the login cookie.
    """
    if token := request.managed.get(b"kimo-token"):
        return "digest:" + crypto.digest(token.decode(errors="replace"))
    for cookie in request.login_cookies()[:4]:
        target_id, actor, expires_at = _unsign_cookie(cookie)
        if target_id == target.id and expires_at > time.time():
            check_origin(request, target)
            return actor
    return None


def check_origin(request: Request, target: RouteTarget) -> None:
    """Raise Forbidden for a cross-origin request. SameSite does not help, as all workloads are one site."""
    origin = request.header(b"origin")
    is_own = not origin or origin.partition("://")[2].lower() == request.host.decode().lower()
    if not (is_own or request.header(b"sec-fetch-site") == "same-origin"):
        raise Forbidden(f"A login works only for pages of the {target.kind} itself.")


def load_scopes(credentials: Collection[str]) -> dict[str, Scope]:
    """Return the scope of each credential that is still valid: "digest:<an API key's digest>" or an actor."""
    digests = [name.removeprefix("digest:") for name in credentials if name.startswith("digest:")]
    keys = get_usable_keys().filter(digest__in=digests, only="")
    return {f"digest:{key.digest}": Scope.for_key(key) for key in keys} | get_scopes(credentials)


def make_login_cookie(target: RouteTarget, actor: str) -> str:
    """Return the Set-Cookie value that logs the actor in to the target."""
    value = signing.dumps([target.id, actor, time.time() + LOGIN_TTL_S], salt=LOGIN_COOKIE)
    secure = "; Secure" if settings.PUBLIC_URL.scheme == "https" else ""
    return f"{LOGIN_COOKIE}={value}; Max-Age={LOGIN_TTL_S}; Path=/; HttpOnly; SameSite=Lax{secure}"


@lru_cache(1024)
def _unsign_cookie(value: str) -> tuple[str, str, float]:
    """Return a login cookie's target id, actor and expiry time, all empty if its signature is wrong."""
    try:
        return tuple(signing.loads(value, salt=LOGIN_COOKIE))
    except signing.BadSignature:
        return "", "", 0
