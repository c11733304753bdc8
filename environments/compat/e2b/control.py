"""What all calls to E2B_API_URL share: authentication, the form of errors, pagination and waiting."""

from collections.abc import Callable
from typing import Any, NoReturn

from django.db.models import Q, QuerySet
from django.http import HttpRequest, HttpResponseBase, JsonResponse
from django.views.decorators.csrf import csrf_exempt
from rest_framework.request import Request

from environments.compat.e2b.errors import Unsupported
from kimo.core.api.waiting import LongPoll
from kimo.core.db.state_machine import StateMachine
from kimo.core.errors import Invalid, KimoError
from projects.access import MinRole, Scope
from projects.auth import KeyAuthentication
from projects.lifecycle import KEY_PREFIX
from projects.models import ApiKey
from projects.views import ScopedViewSet

# The SDK's own timeout is a minute.
WAIT_TIMEOUT_S = 50
# What to do in place of each unsupported feature, by the feature's segment in E2B's paths.
ALTERNATIVES = {
    "logs": "Its log is at /api/v1/sessions/{id}/logs.",
    "secrets": "Pass them as `envs`, which are stored encrypted.",
}
E2B_KEY_PREFIX = "e2b_"


class E2BKeyAuthentication(KeyAuthentication):
    def get_secret(self, request: Request) -> str | None:
        return request.headers.get("X-API-Key", "").strip() or super().get_secret(request)

    def find_key(self, secret: str) -> ApiKey | None:
        """Return the key. Some SDKs insist that it begins with `e2b_`, so that may stand for `kimo_`."""
        if secret.startswith(E2B_KEY_PREFIX):
            return super().find_key(KEY_PREFIX + secret.removeprefix(E2B_KEY_PREFIX)) or super().find_key(
                secret
            )
        return super().find_key(secret)


@csrf_exempt
def no_such_call(request: HttpRequest) -> JsonResponse:
    """Answer 501 to a call that has no route, whatever its credentials."""
    return render_error(_describe_unsupported(request))


def render_error(error: KimoError) -> JsonResponse:
    """Return the error in the form of E2B's API."""
    headers = error.headers | ({} if error.retry_after_s else {"Should-Retry": "false"})
    body = {"code": error.status, "message": error.message}
    return JsonResponse(body, status=error.status, headers=headers)


def _describe_unsupported(request: HttpRequest) -> Unsupported:
    """Return the error for a call that Kimo does not serve, with an alternative if one is known."""
    alternatives = (ALTERNATIVES[word] for word in request.path.split("/") if word in ALTERNATIVES)
    return Unsupported(f"this E2B call ({request.method} {request.path[:200]})", next(alternatives, ""))


class ControlViewSet(ScopedViewSet):
    authentication_classes = [E2BKeyAuthentication]
    schema = None

    @property
    def scope(self) -> Scope:
        """The key's own tenant, even for a staff key: a script that kills all it lists must spare others."""
        return super().scope.with_role(MinRole.PROJECT_MEMBER)

    def render_error(self, error: KimoError) -> JsonResponse:
        return render_error(error)

    def http_method_not_allowed(self, request: HttpRequest, *args: Any, **kwargs: Any) -> NoReturn:
        raise _describe_unsupported(request)

    def paginate(self, rows: QuerySet, query: dict[str, Any], dump: Callable[[Any], Any]) -> JsonResponse:
        """Return a page of the rows by creation time, each through `dump`, with X-Next-Token if more follow.

        The token is the id of the previous page's last row, which need not be among `rows` any longer.
        """
        lookup, sign = ("gt", "") if query.get("order") == "asc" else ("lt", "-")
        if token := query.get("nextToken"):
            if not (last := self.get_queryset().filter(pk=token).first()):
                raise Invalid.field("nextToken", "Use the token that came with the previous page.")
            later = Q(**{f"created_at__{lookup}": last.created_at})
            rows = rows.filter(later | Q(created_at=last.created_at, **{f"pk__{lookup}": last.pk}))
        limit = query["limit"]
        page = list(rows.order_by(f"{sign}created_at", f"{sign}id")[: limit + 1])
        headers = {"X-Next-Token": page[limit - 1].pk} if len(page) > limit else {}
        return JsonResponse([dump(row) for row in page[:limit]], safe=False, headers=headers)

    def respond_when_settled(
        self, row: StateMachine, render: Callable[[Any], HttpResponseBase], timeout_s: float | None = None
    ) -> HttpResponseBase:
        """Return `render(row)`, or its error. The waiting middleware redoes it until the row has settled."""

        def try_render() -> tuple[HttpResponseBase, bool]:
            """Return the response as of now, and whether the row is still in transition."""
            try:
                return render(row), row.is_transitional
            except KimoError as error:
                return self.render_error(error), row.is_transitional

        def reload_and_render() -> tuple[HttpResponseBase, bool]:
            row.refresh_from_db()
            return try_render()

        response: Any
        response, is_transitional = try_render()
        if is_transitional:
            response.long_poll = LongPoll(row.pk, timeout_s or WAIT_TIMEOUT_S, reload_and_render)
        return response
