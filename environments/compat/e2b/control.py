"""What all calls to E2B_API_URL have in common: the key, the shape of a refusal, pages and waiting."""

from collections.abc import Callable
from typing import Any, NoReturn

from django.db.models import Q, QuerySet
from django.http import HttpRequest, HttpResponseBase, JsonResponse
from rest_framework.request import Request

from environments.compat.e2b.errors import Unsupported
from kimo.core.api.waiting import Hold
from kimo.core.db.state_machine import StateMachine
from kimo.core.errors import Invalid, KimoError
from projects.access import Scope
from projects.auth import KeyAuthentication
from projects.views import ScopedViewSet

# The SDK hangs up after a minute.
LONGEST_WAIT_S = 50
INSTEAD = {
    "fork": "Take a snapshot, and create sandboxes from that.",
    "metrics": "Its usage and cost are at /api/v1/usage.",
    "network": "A template's `egress` says what its sandboxes can reach.",
    "paused-retention": "A sandbox can be paused for an hour. Take a snapshot to keep its files for longer.",
    "secrets": "Pass them as `envs`, which are stored encrypted.",
    "templates": "Make them with `kimo templates apply`.",
    "volumes": "Kimo's own are at /api/v1/volumes.",
}


class HeaderKey(KeyAuthentication):
    def secret_of(self, request: Request) -> str | None:
        return request.headers.get("X-API-Key", "").strip() or super().secret_of(request)


class ControlViewSet(ScopedViewSet):
    authentication_classes = [HeaderKey]
    schema = None

    @property
    def scope(self) -> Scope:
        """A script that kills all that it can list must not reach other tenants, even with a staff key."""
        return Scope(super().scope.actor, self.key.organization_id, self.key.project_id)

    def refuse(self, error: KimoError) -> JsonResponse:
        headers = error.headers | ({} if error.retry_after_s else {"Should-Retry": "false"})
        return JsonResponse(
            {"code": error.status, "message": error.message}, status=error.status, headers=headers
        )

    def http_method_not_allowed(self, request: HttpRequest, *args: Any, **kwargs: Any) -> NoReturn:
        instead = next((INSTEAD[word] for word in request.path.split("/") if word in INSTEAD), "")
        raise Unsupported(f"this call of E2B's ({request.method} {request.path[:200]})", instead)

    def page(self, rows: QuerySet, query: dict[str, Any], show: Callable[[Any], Any]) -> JsonResponse:
        """The token is the id of the last row of the page before, which may have left the list since."""
        beyond, sign = ("gt", "") if query.get("order") == "asc" else ("lt", "-")
        if token := query.get("nextToken"):
            if not (last := self.get_queryset().filter(pk=token).first()):
                raise Invalid.field("nextToken", "Use the one that came with the page before.")
            later = Q(**{f"created_at__{beyond}": last.created_at})
            rows = rows.filter(later | Q(created_at=last.created_at, **{f"pk__{beyond}": last.pk}))
        limit = query["limit"]
        found = list(rows.order_by(f"{sign}created_at", f"{sign}id")[: limit + 1])
        headers = {"X-Next-Token": found[limit - 1].pk} if len(found) > limit else {}
        return JsonResponse([show(row) for row in found[:limit]], safe=False, headers=headers)

    def once_settled(
        self, subject: StateMachine, answer: Callable[[Any], HttpResponseBase], seconds: float | None = None
    ) -> HttpResponseBase:
        def look() -> tuple[HttpResponseBase, bool]:
            try:
                return answer(subject), subject.is_transitional
            except KimoError as error:
                return self.refuse(error), subject.is_transitional

        def look_again() -> tuple[HttpResponseBase, bool]:
            subject.refresh_from_db()
            return look()

        response, is_passing = look()
        if is_passing:
            response.hold = Hold(subject.pk, seconds or LONGEST_WAIT_S, look_again)  # type: ignore[attr-defined]
        return response


class Unknown(ControlViewSet):
    """For every call that has no route."""
