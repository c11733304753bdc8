"""The calls to E2B_SANDBOX_URL. A view checks who asks, and the rest goes on in the event loop."""

from collections.abc import Awaitable, Callable
from functools import partial

from django.core.handlers.asgi import ASGIRequest
from django.http import HttpRequest, HttpResponse, HttpResponseBase, JsonResponse
from django.views.decorators.csrf import csrf_exempt
from rest_framework.request import Request

from environments.compat.basic import basic_login
from environments.compat.e2b import connect, filesystem, processes, tokens, transfers
from environments.compat.e2b.connect import Call
from environments.compat.e2b.errors import NotRunning, Unsupported
from environments.kinds.sandboxes import clock, lifecycle
from environments.kinds.sandboxes.models import Session, sessions
from kimo.core.api.deferred import Deferred
from kimo.core.errors import KimoError
from projects.views import ScopedViewSet

PROCEDURES = processes.PROCEDURES | filesystem.PROCEDURES
DEFAULT_USER = "user"


class Inside(ScopedViewSet):
    authentication_classes = [tokens.AccessToken]
    queryset = sessions()
    repeatable = ("upload", "call")
    schema = None

    def refuse(self, error: KimoError) -> JsonResponse:
        return connect.refusal(error)

    def health(self, request: Request) -> HttpResponse:
        self._running()
        return HttpResponse(status=204)

    def download(self, request: Request) -> Deferred:
        return self._later(partial(transfers.download, self._entered(), request.query_params.get("path", "")))

    def upload(self, request: Request) -> Deferred:
        return self._later(partial(transfers.upload, self._entered(), request.query_params.get("path", "")))

    def call(self, request: Request, procedure: str) -> Deferred:
        if procedure not in PROCEDURES:
            raise Unsupported(f"the procedure {procedure[:100]}")
        return self._later(partial(connect.answer, PROCEDURES[procedure], self._entered()))

    def _running(self) -> Session:
        session = self.get_queryset().filter(pk=self.request.headers[tokens.SANDBOX_HEADER]).first()
        if not session:
            raise NotRunning("It ended long ago")
        clock.catch_up(session, self.scope.actor)
        if session.state not in session.queue_states:
            hint = (
                ": connect() resumes it" if session.state == Session.State.PAUSED else f" ({session.reason})"
            )
            raise NotRunning(f"It is {session.state}{hint}")
        return session

    def _entered(self) -> Call:
        lifecycle.enter(session := self._running(), actor=self.scope.actor, touch=False)
        user = self._user() or DEFAULT_USER
        if not (user == DEFAULT_USER or (user == "root" and session.template.definition.user == 0)):
            raise Unsupported(f"the user {user[:50]!r}", "A sandbox has the one `user` of its template.")
        request = self.request._request
        assert isinstance(request, ASGIRequest)
        return Call(session, self.scope.actor, request.headers, request.scope.get("body"), self._check_again)

    def _check_again(self) -> None:
        tokens.key_in_force(self.key.pk)
        self._running()

    def _user(self) -> str:
        if login := basic_login(self.request):
            return login[0]
        return self.request.query_params.get("username", "")

    def _later(self, work: Callable[[], Awaitable[HttpResponseBase]]) -> Deferred:
        return Deferred(work, self.refuse)


@csrf_exempt
def signed_address(request: HttpRequest) -> JsonResponse:
    """The SDK makes these outside of E2B_SANDBOX_URL, and names no sandbox in them."""
    return connect.refusal(
        Unsupported("download_url() and upload_url()", "Use files.read() and files.write().")
    )
