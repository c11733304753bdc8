"""What all calls to E2B_API_URL share: authentication, the form of errors, pagination and waiting."""

from collections.abc import Callable
from typing import Any, NoReturn

from django.db.models import Q, QuerySet
from django.http import HttpRequest, HttpResponseBase, JsonResponse
from rest_framework.request import Request

from environments.compat.e2b.errors import Unsupported
from kimo.core.api.waiting import LongPoll
from kimo.core.db.state_machine import StateMachine
from kimo.core.errors import Invalid, KimoError
from projects.access import MinRole, Scope
from projects.auth import KeyAuthentication
from projects.views import ScopedViewSet

# The SDK's own timeout is a minute.
WAIT_TIMEOUT_S = 50
# What to do in place of each unsupported feature, by the feature's segment in E2B's paths.
ALTERNATIVES = {
    "fork": "Take a snapshot, and create sandboxes from that.",
    "metrics": "Its usage and cost are at /api/v1/usage.",
    "network": "A template's `egress` says what its sandboxes can reach.",
    "paused-retention": "A sandbox can be paused for an hour. Take a snapshot to keep its files for longer.",
    "secrets": "Pass them as `envs`, which are stored encrypted.",
    "templates": "Create templates with `kimo templates apply`.",
    "volumes": "Kimo's own volumes are at /api/v1/volumes.",
}


class E2BKeyAuthentication(KeyAuthentication):
    def get_secret(self, request: Request) -> str | None:
        return request.headers.get("X-API-Key", "").strip() or super().get_secret(request)


class ControlViewSet(ScopedViewSet):
    authentication_classes = [E2BKeyAuthentication]
    schema = None

    @property
    def scope(self) -> Scope:
        """The key's own tenant, even for a staff key: a script that kills all it lists must spare others."""
        return super().scope.with_role(MinRole.PROJECT_MEMBER)

    def render_error(self, error: KimoError) -> JsonResponse:
        headers = error.headers | ({} if error.retry_after_s else {"Should-Retry": "false"})
        body = {"code": error.status, "message": error.message}
        return JsonResponse(body, status=error.status, headers=headers)

    def http_method_not_allowed(self, request: HttpRequest, *args: Any, **kwargs: Any) -> NoReturn:
        """Raise Unsupported for a call that has no route, with an alternative if one is known."""
        alternatives = (ALTERNATIVES[word] for word in request.path.split("/") if word in ALTERNATIVES)
        raise Unsupported(f"this E2B call ({request.method} {request.path[:200]})", next(alternatives, ""))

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
