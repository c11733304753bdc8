"""The base view sets, which apply the API's conventions to every route."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, ClassVar

from django.db.models import Model, QuerySet
from django.http import HttpRequest, HttpResponseBase, JsonResponse
from drf_spectacular.utils import extend_schema
from rest_framework import serializers, viewsets
from rest_framework.decorators import action
from rest_framework.fields import empty
from rest_framework.request import Request
from rest_framework.response import Response

from kimo.core.api import idempotency, rate_limits
from kimo.core.api.errors import error_response
from kimo.core.api.fields import Input
from kimo.core.api.pagination import OldestFirstPagination
from kimo.core.api.parsing import check_text
from kimo.core.api.waiting import MAX_WAIT_S, LongPoll, WaitQuery
from kimo.core.db.connections import release_connection
from kimo.core.errors import KimoError, NotFound, RateLimited, Unauthenticated
from kimo.core.observability import logs


def route(
    path: str,
    body: Any = None,
    response: Any = empty,
    query: type[serializers.Serializer] | None = None,
    methods: Sequence[Any] = ("get",),
    **options: Any,
) -> Callable[[Any], Any]:
    """Return a decorator that routes a method as `…/{id}<path>`, with these schemas in OpenAPI.

    The response is the view's own object unless given. `options` go to DRF's `action`.
    """

    def decorate(method: Any) -> Any:
        describe = extend_schema(request=body, responses=response, parameters=[query] if query else None)
        return describe(action(methods, detail=True, url_path=path, **options)(method))

    return decorate


def verb(
    body: type[Input] | None = None, response: Any = empty, methods: Sequence[str] = ("post",), **options: Any
) -> Callable[[Any], Any]:
    """Return a decorator like `route`, for a POST to `…/{id}:the-methods-name`."""

    def decorate(method: Any) -> Any:
        path = ":" + method.__name__.replace("_", "-")
        return route(path, body, response, methods=methods, **options)(method)

    return decorate


class ViewSet(viewsets.GenericViewSet):
    lookup_field = "id"
    http_method_names = ["get", "post", "put", "patch", "delete", "head"]
    # Actions that ignore an Idempotency-Key: they are safe to repeat, and their response must be fresh.
    repeatable: ClassVar[tuple[str, ...]] = ()
    wait_s: float = 0

    def dispatch(self, request: HttpRequest, *args: Any, **kwargs: Any) -> HttpResponseBase:
        """Handle the request, and count a 401 against the client's address."""
        try:
            response = super().dispatch(request, *args, **kwargs)
            if response.status_code == Unauthenticated.status:
                rate_limits.count_failure(request)
            return response
        except RateLimited as error:
            return self.render_error(error)
        finally:
            release_connection()

    def render_error(self, error: KimoError) -> JsonResponse:
        """Return the response for an error. An adapter overrides this to use its own protocol's format."""
        return error_response(error)

    def perform_authentication(self, request: Request) -> None:
        """Authenticate the request, name its key in the log, and count the call against the key's rate."""
        if key := request.auth:
            logs.add_context(actor=f"key:{key.pk}")
            rate_limits.count_call(key.pk)

    def initial(self, request: Request, *args: Any, **kwargs: Any) -> None:
        """Validate the URL and `?wait`, and make a POST with an Idempotency-Key run only once."""
        super().initial(request, *args, **kwargs)
        check_text([request.path, *request.query_params.dict().values()])
        self.wait_s = min(self.parse_query(WaitQuery)["wait"], MAX_WAIT_S)
        if self.action and idempotency.HEADER in request.headers and self.action not in self.repeatable:
            handler = partial(getattr(self, self.action), request, *args, **kwargs)
            self.post = lambda *_, **__: idempotency.run_once(request, handler)

    def parse_body(self, serializer_class: type[Input] = Input, *, partial: bool = False) -> dict[str, Any]:
        """Return the request's body as validated by the serializer, or raise ValidationError."""
        return _validate(serializer_class(data=self.request.data, partial=partial))

    def parse_query(self, serializer_class: type[serializers.Serializer]) -> dict[str, Any]:
        """Return the query parameters as validated by the serializer, or raise ValidationError."""
        return _validate(serializer_class(data=self.request.query_params.dict()))

    def respond(self, instance: Model, status: int = 200) -> Response:
        return Response(self.get_serializer(instance).data, status=status)

    def respond_with_page(self, rows: QuerySet, serializer_class: type[serializers.Serializer]) -> Response:
        """Return the page of `rows` that the request's `limit` and `cursor` select."""
        return self.get_paginated_response(serializer_class(self.paginate_queryset(rows), many=True).data)


def _validate(serializer: serializers.Serializer) -> dict[str, Any]:
    serializer.is_valid(raise_exception=True)
    return serializer.validated_data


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
    """Adds the `/trace` route, and `?wait` for every response that shows the object."""

    @route("/trace", response=ChangeSerializer(many=True), pagination_class=OldestFirstPagination)
    def trace(self, request: Request, id: str) -> Response:
        """Every change of state, oldest first."""
        return self.respond_with_page(self.get_object().trace, ChangeSerializer)

    def finalize_response(self, request: Request, response: Any, *args: Any, **kwargs: Any) -> Response:
        """Attach a long poll to a successful response if `?wait` is set and the object may still change."""
        data: Any = getattr(response, "data", {})
        if self.wait_s and response.status_code < 300 and (subject := data.get("id")):
            instance = data.serializer.instance if hasattr(data, "serializer") else None
            if instance is None or instance.is_transitional:  # A replayed response is always read again.
                poll = partial(self._poll, subject, response.status_code)
                response.long_poll = LongPoll(subject, self.wait_s, poll)
        return super().finalize_response(request, response, *args, **kwargs)

    def reload_serializer(self, subject: str) -> Any:
        """Return a serializer of the object with that id, freshly read. Raises NotFound if it is gone."""
        if instance := self.get_queryset().filter(pk=subject).first():
            return self.get_serializer(instance)
        raise NotFound("The object is gone.")

    def _poll(self, subject: str, status: int) -> tuple[HttpResponseBase, bool]:
        """Return a fresh response for the object, and whether the object is still transitional."""
        serializer = self.reload_serializer(subject)
        return JsonResponse(serializer.data, status=status), serializer.instance.is_transitional
