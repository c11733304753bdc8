"""The calls to E2B_SANDBOX_URL, which E2B's own guest, envd, would serve.

A view only checks the caller. The work is done in the event loop, with no database connection held.
"""

from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, cast

from django.core.handlers.asgi import ASGIRequest
from django.http import HttpRequest, HttpResponse, HttpResponseBase, JsonResponse
from django.views.decorators.csrf import csrf_exempt
from rest_framework.request import Request

from environments.compat.basic_auth import read_basic_auth
from environments.compat.e2b import connect, filesystem, processes, tokens, transfers
from environments.compat.e2b.connect import EnvdCall
from environments.compat.e2b.errors import NotRunning, Unsupported
from environments.kinds.sandboxes import deadlines, lifecycle
from environments.kinds.sandboxes.models import Session, sessions
from kimo.core.api.deferred import DeferredResponse
from kimo.core.errors import KimoError
from projects.views import ScopedViewSet

PROCEDURES = processes.PROCEDURES | filesystem.PROCEDURES
DEFAULT_USER = "user"


class EnvdViewSet(ScopedViewSet):
    authentication_classes = [tokens.AccessTokenAuthentication]
    queryset = sessions()
    repeatable = ("upload", "call")
    schema = None

    def render_error(self, error: KimoError) -> JsonResponse:
        return connect.render_error(error)

    def health(self, request: Request) -> HttpResponse:
        self._get_running_session()
        return HttpResponse(status=204)

    def download(self, request: Request) -> DeferredResponse:
        return self._defer(transfers.download, request.query_params.get("path", ""))

    def upload(self, request: Request) -> DeferredResponse:
        return self._defer(transfers.upload, request.query_params.get("path", ""))

    def call(self, request: Request, procedure: str) -> DeferredResponse:
        if procedure not in PROCEDURES:
            raise Unsupported(f"the procedure {procedure[:100]}")
        return self._defer(connect.run_procedure, PROCEDURES[procedure])

    def _get_running_session(self) -> Session:
        """Return the session that the request names. Raises NotRunning unless it is starting or running."""
        session = self.get_queryset().filter(pk=self.request.headers[tokens.SANDBOX_HEADER]).first()
        if not session:
            raise NotRunning("It ended long ago")
        deadlines.end_if_overdue(session, self.scope.actor)
        if session.state not in session.queue_states:
            is_paused = session.state == Session.State.PAUSED
            hint = ": connect() resumes it" if is_paused else f" ({session.reason})"
            raise NotRunning(f"It is {session.state}{hint}")
        return session

    def _defer(
        self, handler: Callable[[EnvdCall, Any], Awaitable[HttpResponseBase]], argument: Any
    ) -> DeferredResponse:
        """Check the session and the requested user, and leave `handler(call, argument)` to the event loop."""
        session = self._get_running_session()
        lifecycle.prepare_for_use(session, actor=self.scope.actor, touch=False)
        credentials = read_basic_auth(self.request)
        user = (credentials[0] if credentials else self.request.query_params.get("username")) or DEFAULT_USER
        if not (user == DEFAULT_USER or (user == "root" and session.template.definition.user == 0)):
            raise Unsupported(f"the user {user[:50]!r}", "A sandbox has only its template's `user`.")
        body = cast(ASGIRequest, self.request).scope.get("body")  # DRF's Request proxies to Django's.
        call = EnvdCall(session, self.scope.actor, self.request.headers, body, self._check_access)
        return DeferredResponse(partial(handler, call, argument), self.render_error)

    def _check_access(self) -> None:
        """Raise a KimoError if the caller's key has been revoked, or the session is no longer running."""
        tokens.get_live_key(self.key.pk)
        self._get_running_session()


@csrf_exempt
def reject_signed_url(request: HttpRequest) -> JsonResponse:
    """Answer 501 to the SDK's signed file URLs, which are outside E2B_SANDBOX_URL and name no sandbox."""
    error = Unsupported("download_url() and upload_url()", "Use files.read() and files.write().")
    return connect.render_error(error)
