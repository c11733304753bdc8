"""Who may reach a workload. It is asked again for as long as an exchange lasts."""

import time
from collections.abc import Collection
from functools import lru_cache
from typing import NamedTuple

from django.conf import settings
from django.core import signing

from environments.gateway.cache import Entry
from environments.gateway.request import LOGIN_COOKIE, Request
from environments.gateway.targets import Target
from kimo.core import crypto
from kimo.core.errors import Forbidden, NotFound, Unauthenticated
from projects.access import Scope, live_keys, scopes_of

LOGIN_S = 12 * 3600
NO_SUCH_HOST = "Nothing is at this address."


class Admission(NamedTuple):
    route: Entry[Target]
    credential: Entry[Scope] | None

    def check(self) -> Target:
        """Raise unless the door is open now."""
        target, scope = self.route.value, self.credential.value if self.credential else None
        self.route.unused_for = 0
        if self.credential:
            self.credential.unused_for = 0
        if target is None:
            raise NotFound(NO_SUCH_HOST)
        if not target.public:
            if scope is None:
                raise Unauthenticated(
                    f"This {target.kind} is private. Open it with a login link, or send a key as Kimo-Token."
                )
            if not scope.covers(target.organization, target.project):
                raise NotFound(NO_SUCH_HOST)
        if target.halt:
            raise target.halt.refusal()
        return target


def credential_of(request: Request, target: Target) -> str | None:
    """The name by which `load_scopes` knows what the request presents."""
    if token := request.aside.get(b"kimo-token"):
        return "digest:" + crypto.digest(token.decode(errors="replace"))
    for cookie in request.login_cookies()[:4]:
        target_id, actor, expires = _read_cookie(cookie)
        if target_id == target.id and expires > time.time():
            check_origin(request)
            return actor
    return None


def check_origin(request: Request) -> None:
    """To a browser all workloads are one site, so SameSite does not keep one from using another's cookie."""
    origin = request.header(b"origin")
    is_own = not origin or origin.partition("://")[2].lower() == request.host.decode().lower()
    if not (is_own or request.header(b"sec-fetch-site") == "same-origin"):
        raise Forbidden("A login works only for pages of the environment itself.")


def load_scopes(credentials: Collection[str]) -> dict[str, Scope]:
    digests = [name.removeprefix("digest:") for name in credentials if name.startswith("digest:")]
    keys = live_keys().filter(digest__in=digests, only="")
    return {f"digest:{key.digest}": Scope.of(key) for key in keys} | scopes_of(credentials)


def login_cookie(target: Target, actor: str) -> str:
    value = signing.dumps([target.id, actor, time.time() + LOGIN_S], salt=LOGIN_COOKIE)
    secure = "; Secure" if settings.PUBLIC_URL.scheme == "https" else ""
    return f"{LOGIN_COOKIE}={value}; Max-Age={LOGIN_S}; Path=/; HttpOnly; SameSite=Lax{secure}"


@lru_cache(1024)
def _read_cookie(value: str) -> tuple[str, str, float]:
    try:
        return tuple(signing.loads(value, salt=LOGIN_COOKIE))
    except signing.BadSignature:
        return "", "", 0
