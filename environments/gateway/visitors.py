"""Finds out who a visitor is on the slow path, sends a browser to sign in, and answers login links."""

import math
import re
import time
from concurrent.futures import Executor
from contextlib import suppress
from functools import partial
from urllib.parse import urlencode

from django.conf import settings

from environments.gateway import access, responses
from environments.gateway.cache import CacheEntry, LiveCache
from environments.gateway.request import Request
from environments.gateway.responses import GatewayResponse
from environments.gateway.targets import RouteTarget
from environments.workloads import logins
from kimo.core.db.connections import in_thread
from kimo.core.errors import Forbidden, Unauthenticated
from projects.access import Scope
from projects.lifecycle import record_staff_entry

SIGN_IN_PATH = "/enter"
LOCAL_PATH = re.compile(r"/(?![/\\])[!-~]*")
# Safari follows 16 redirects in a row, and signing in has taken several already.
MAX_REDIRECTS = 6
# A staff visit is passed on to `record_staff_entry` again after this long.
STAFF_ENTRY_RECHECK_S = 60


class Visitors:
    def __init__(self, readers: Executor, writers: Executor) -> None:
        self.credentials = LiveCache(
            partial(in_thread, readers, access.load_scopes), lambda scope: (scope.actor,)
        )
        self._writers = writers
        self._staff_entries: dict[tuple[str, str], float] = {}
        """When each entry was last recorded, by the actor and the workload's id."""

    async def identify(self, request: Request, target: RouteTarget) -> CacheEntry[Scope] | None:
        """Return the cache entry of the request's valid credential, or None. Raises as `read_credential`."""
        name = access.read_credential(request, target)
        return await self.credentials.get(name) if name else None

    async def has_access(self, request: Request, target: RouteTarget) -> bool:
        """Return whether the request has a credential that covers the target, public or not."""
        with suppress(Forbidden):
            scope = entry.value if (entry := await self.identify(request, target)) else None
            return scope is not None and scope.covers(target.organization, target.project, target.people)
        return False

    def is_unrecorded_staff(self, scope: Scope | None, target: RouteTarget) -> bool:
        """Return whether the visitor enters a personal workload as staff, and that must be recorded first."""
        if not (scope and scope.staff and target.people is not None):
            return False
        recorded_at = self._staff_entries.get((scope.actor, target.id), -math.inf)
        return time.monotonic() - recorded_at > STAFF_ENTRY_RECHECK_S

    async def record_staff_entry(self, scope: Scope, target: RouteTarget) -> None:
        await in_thread(self._writers, record_staff_entry, scope, target.id)
        now = time.monotonic()
        recent = {key: at for key, at in self._staff_entries.items() if now - at < STAFF_ENTRY_RECHECK_S}
        self._staff_entries = recent | {(scope.actor, target.id): now}

    async def follow_link(self, request: Request, target: RouteTarget) -> GatewayResponse:
        """Return the redirect for a login link. A used one still leads those with access to its page."""
        token, path = request.query_parameter("token"), read_next_path(request)
        if redeemed := await in_thread(self._writers, logins.redeem, target.id, token):
            is_long_chain = redeemed.hosts_left and redeemed.hosts_left % MAX_REDIRECTS == 0
            redirect = responses.redirect_by_page if is_long_chain else responses.redirect
            return redirect(redeemed.next_url, access.make_login_cookies(redeemed.login))
        if request.is_from_browser or await self.has_access(request, target):
            return responses.redirect(path)
        raise Unauthenticated("This login link has been used or has expired. Ask for a new one.")


def answer_anonymous(request: Request, target: RouteTarget) -> GatewayResponse | None:
    """Return the answer to a private workload's visitor with no valid credential, or None for a plain 401.

    A preflight never has one. The gateway answers it itself, since anyone could forge one to reach the app.
    """
    if request.is_preflight:
        access.check_origin(request, target)
        return responses.allow_preflight(request) if request.header(b"origin") else None
    if request.is_from_browser and target.routing.has_logins and b"kimo-token" not in request.managed:
        query = {"host": request.host.lower(), "path": request.url}
        return responses.redirect(f"{settings.PUBLIC_URL.geturl()}{SIGN_IN_PATH}?{urlencode(query)}")
    return None


def read_next_path(request: Request) -> str:
    """Return the request's `next` parameter if that is a path on the same host, and otherwise the root."""
    path = request.query_parameter("next")
    return path if LOCAL_PATH.fullmatch(path) else "/"
