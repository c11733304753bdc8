"""The calls to E2B_SANDBOX_URL, which E2B's own guest, envd, would serve.

A view only checks the caller. The work is done in the event loop, with no database connection held.
"""

from collections.abc import Awaitable, Callable
from functools import cached_property, partial
from pathlib import PurePosixPath
from typing import Any, cast

from django.core.handlers.asgi import ASGIRequest
from django.http import HttpResponse, HttpResponseBase, JsonResponse
from django.utils.http import content_disposition_header
from rest_framework.authentication import BaseAuthentication
from rest_framework.request import Request

from environments.compat.basic_auth import read_basic_auth
from environments.compat.e2b import connect, filesystem, processes, signatures, tokens, transfers
from environments.compat.e2b.connect import EnvdCall
from environments.compat.e2b.errors import NotRunning, Unsupported
from environments.kinds.sandboxes import lifecycle
from environments.kinds.sandboxes.models import Session, sessions
from environments.kinds.sandboxes.pauses import lifecycle as pauses
from kimo.core.api.deferred import DeferredResponse
from kimo.core.errors import Invalid, KimoError
from projects.views import ScopedViewSet

PROCEDURES = processes.PROCEDURES | filesystem.PROCEDURES
MAX_USER_CHARACTERS = 256


class SandboxCallViewSet(ScopedViewSet):
    """The base of the views that serve one running sandbox, which a header names."""

    authentication_classes: list[type[BaseAuthentication]] = [tokens.AccessTokenAuthentication]
    queryset = sessions()
    schema = None

    @cached_property
    def sandbox_id(self) -> str:
        return self.request.headers[tokens.SANDBOX_HEADER]

    def render_error(self, error: KimoError) -> JsonResponse:
        return connect.render_error(error)

    def get_running_session(self, *, may_resume: bool = True) -> Session:
        """Return the sandbox's session. Raises NotRunning unless it starts, runs or resumes on a request."""
        session = pauses.find_latest(self.get_queryset(), self.sandbox_id, self.scope.actor)
        if not session:
            raise NotRunning("It ended long ago")
        if may_resume:
            session = pauses.resume_for_request(session, self.scope.actor)
        if session.state in session.queue_states:
            return session
        if pauses.is_paused(session):
            raise NotRunning("It is paused: connect() resumes it")
        raise NotRunning(f"It is {session.state} ({session.reason})")

    def defer(
        self, handler: Callable[[EnvdCall, Any], Awaitable[HttpResponseBase]], argument: Any
    ) -> DeferredResponse:
        """Check the session and the requested user, and leave `handler(call, argument)` to the event loop."""
        session = self.get_running_session()
        lifecycle.prepare_for_use(session, actor=self.scope.actor, touch=False)
        if len(user := self.get_username()) > MAX_USER_CHARACTERS:
            raise Invalid.field("user", f"Can be {MAX_USER_CHARACTERS} characters at most.")
        body = cast(ASGIRequest, self.request).scope.get("body")  # DRF's Request proxies to Django's.
        call = EnvdCall(session, self.scope.actor, self.request.headers, body, self._check_access, user)
        return DeferredResponse(partial(handler, call, argument), self.render_error)

    def get_username(self) -> str:
        """Return the user that the call is to act as, or "" for the default."""
        credentials = read_basic_auth(self.request)
        return credentials[0] if credentials else ""

    def _check_access(self) -> None:
        """Raise a KimoError if the caller's key has been revoked, or the session is no longer running."""
        tokens.get_live_key(self.key.pk)
        self.get_running_session(may_resume=False)


class EnvdViewSet(SandboxCallViewSet):
    repeatable = ("call",)

    def health(self, request: Request) -> HttpResponse:
        self.get_running_session(may_resume=False)
        return HttpResponse(status=204)

    def call(self, request: Request, procedure: str) -> DeferredResponse:
        if procedure not in PROCEDURES:
            raise Unsupported(f"the procedure {procedure[:100]}")
        return self.defer(connect.run_procedure, PROCEDURES[procedure])


class TransferViewSet(SandboxCallViewSet):
    """Downloads and uploads, with the sandbox's token or by a signed URL."""

    authentication_classes = [signatures.SignatureAuthentication, tokens.AccessTokenAuthentication]
    repeatable = ("upload",)

    def render_error(self, error: KimoError) -> JsonResponse:
        body = {"code": error.status, "message": error.message}
        return JsonResponse(body, status=error.status, headers=error.headers)

    def download(self, request: Request) -> DeferredResponse:
        response = self.defer(transfers.download, path := request.query_params.get("path", ""))
        name = "".join(filter(str.isprintable, PurePosixPath(path).name))
        response["Content-Disposition"] = content_disposition_header(True, name) or ""
        return response

    def upload(self, request: Request) -> DeferredResponse:
        return self.defer(transfers.upload, request.query_params.get("path", ""))

    def get_username(self) -> str:
        """Return the user in the URL. A signature covers that, and no header."""
        in_url = self.request.query_params.get("username", "")
        return in_url if "signature" in self.request.query_params else super().get_username() or in_url

    def finalize_response(self, request: Request, response: Any, *args: Any, **kwargs: Any) -> Any:
        """Let any page read the response. No cookie authenticates these calls."""
        response["Access-Control-Allow-Origin"] = "*"
        return super().finalize_response(request, response, *args, **kwargs)
