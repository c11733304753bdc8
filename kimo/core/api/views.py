import threading
from collections.abc import Callable
from functools import partial
from typing import Any, ClassVar

from django.db.models import Model
from django.http import HttpRequest, HttpResponseBase, JsonResponse
from drf_spectacular.utils import extend_schema
from rest_framework import serializers, viewsets
from rest_framework.decorators import action
from rest_framework.request import Request
from rest_framework.response import Response

from kimo.core.api import idempotency, rate_limits
from kimo.core.api.errors import error_response
from kimo.core.api.fields import Input
from kimo.core.api.pagination import OldestFirst
from kimo.core.api.parsing import check_text
from kimo.core.api.waiting import MAX_WAIT_S, Hold, WaitQuery
from kimo.core.db.connections import release_connection
from kimo.core.errors import KimoError, NotFound, RateLimited, Unauthenticated, Unavailable
from kimo.core.observability import logs

# A crowd queues here. At the pool of connections, a wait of seconds would pass for an outage.
turns = threading.BoundedSemaphore(8)
LONGEST_QUEUE_S = 30


def verb(
    body: type[Input] | None = None, answer: Any = None, methods: tuple[Any, ...] = ("post",), **options: Any
) -> Callable[[Any], Any]:
    """Route a method as POST …/{id}:its-name."""

    def decorate(method: Any) -> Any:
        path = ":" + method.__name__.replace("_", "-")
        described = extend_schema(request=body, **({"responses": answer} if answer else {}))
        return described(action(methods, detail=True, url_path=path, **options)(method))

    return decorate


class ViewSet(viewsets.GenericViewSet):
    lookup_field = "id"
    http_method_names = ["get", "post", "put", "patch", "delete", "head"]
    # Actions that are safe to repeat as they are, and whose answer must be fresh.
    repeatable: ClassVar[tuple[str, ...]] = ()
    wait_s: float = 0

    def dispatch(self, request: HttpRequest, *args: Any, **kwargs: Any) -> HttpResponseBase:
        if not turns.acquire(timeout=LONGEST_QUEUE_S):
            return self.refuse(Unavailable("Kimo has more requests than it can answer now."))
        try:
            response = super().dispatch(request, *args, **kwargs)
            if response.status_code == Unauthenticated.status:
                rate_limits.count_failure(request)
            return response
        except RateLimited as refusal:
            return self.refuse(refusal)
        finally:
            release_connection()
            turns.release()

    def refuse(self, error: KimoError) -> JsonResponse:
        """An adapter overrides this, to give every refusal its own protocol's shape."""
        return error_response(error)

    def perform_authentication(self, request: Request) -> None:
        if key := request.auth:
            logs.note(actor=f"key:{key.pk}")
            rate_limits.count_call(key.pk)

    def initial(self, request: Request, *args: Any, **kwargs: Any) -> None:
        super().initial(request, *args, **kwargs)
        check_text([request.path, *request.query_params.dict().values()])
        self.wait_s = min(self.query(WaitQuery)["wait"], MAX_WAIT_S)
        if self.action and idempotency.HEADER in request.headers and self.action not in self.repeatable:
            handler = partial(getattr(self, self.action), request, *args, **kwargs)
            self.post = lambda *_, **__: idempotency.once(request, handler)

    def body(self, shape: type[Input] = Input, *, partial: bool = False) -> dict[str, Any]:
        serializer = shape(data=self.request.data, partial=partial)
        serializer.is_valid(raise_exception=True)
        return serializer.validated_data

    def query(self, shape: type[serializers.Serializer]) -> dict[str, Any]:
        serializer = shape(data=self.request.query_params.dict())
        serializer.is_valid(raise_exception=True)
        return serializer.validated_data

    def answer(self, instance: Model, status: int = 200) -> Response:
        return Response(self.get_serializer(instance).data, status=status)


class ChangeSerializer(serializers.Serializer):
    def get_fields(self) -> dict[str, serializers.Field]:
        return {
            "from": serializers.CharField(source="source", allow_null=True),
            "to": serializers.CharField(source="target"),
            "at": serializers.DateTimeField(),
            "reason": serializers.CharField(),
            "actor": serializers.CharField(),
        }


class StateMachineViewSet(ViewSet):
    """Adds the trace, and makes every answer that is the object honour `?wait`."""

    @extend_schema(responses=ChangeSerializer(many=True))
    @action(["get"], detail=True, url_path="/trace", pagination_class=OldestFirst)
    def trace(self, request: Request, id: str) -> Response:
        """Every change of state, oldest first."""
        page = self.paginate_queryset(self.get_object().trace)
        return self.get_paginated_response(ChangeSerializer(page, many=True).data)

    def finalize_response(self, request: Request, response: Any, *args: Any, **kwargs: Any) -> Response:
        data: Any = getattr(response, "data", {})
        if self.wait_s and response.status_code < 300 and (subject := data.get("id")):
            shown = data.serializer.instance if hasattr(data, "serializer") else None
            if shown is None or shown.is_transitional:  # A replayed answer is always read again.
                look_again = partial(self._look_again, subject, response.status_code)
                response.hold = Hold(subject, self.wait_s, look_again)
        return super().finalize_response(request, response, *args, **kwargs)

    def read_again(self, subject: str) -> Any:
        """A serializer of the object that is being waited for, as it is now."""
        if instance := self.get_queryset().filter(pk=subject).first():
            return self.get_serializer(instance)
        raise NotFound("The object is gone.")

    def _look_again(self, subject: str, status: int) -> tuple[HttpResponseBase, bool]:
        serializer = self.read_again(subject)
        return JsonResponse(serializer.data, status=status), serializer.instance.is_transitional
