"""The routes under /runs."""

from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, cast

from django.core.handlers.asgi import ASGIRequest
from django.http import HttpResponseBase, JsonResponse
from drf_spectacular.utils import extend_schema, extend_schema_view
from rest_framework.decorators import action
from rest_framework.mixins import ListModelMixin, RetrieveModelMixin
from rest_framework.request import Request
from rest_framework.response import Response

from environments.runs import lifecycle, stdin
from environments.runs.api import serializers
from environments.runs.models import Run, without_output
from environments.runs.output import Stream
from kimo.core.api import idempotency
from kimo.core.api.deferred import BINARY_REQUEST, BINARY_RESPONSE, DeferredResponse, stream_bytes
from kimo.core.api.views import StateMachineViewSet
from kimo.core.db.connections import in_thread
from kimo.core.scheduling.notifications import notifier
from projects.views import ScopedViewSet

readers = ThreadPoolExecutor(2, "output")
output_schema = extend_schema(parameters=[serializers.OutputQuery], responses=BINARY_RESPONSE)


@extend_schema_view(list=extend_schema(parameters=[serializers.RunQuery]))
class Runs(ListModelMixin, RetrieveModelMixin, ScopedViewSet, StateMachineViewSet):
    """Runs are commands in a session or an environment, with their results. A list leaves out the output."""

    queryset = Run.objects.all()

    def get_serializer_class(self) -> Any:
        return serializers.RunSummarySerializer if self.action == "list" else serializers.RunSerializer

    def filter_queryset(self, queryset: Any) -> Any:
        if self.action != "list":
            return queryset
        return without_output(queryset.filter(**self.get_filters(serializers.RunQuery)))

    def destroy(self, request: Request, id: str) -> Response:
        """Cancel the run, and kill every process that it has started."""
        return self.run_action(lifecycle.cancel)

    @extend_schema(
        parameters=[serializers.StdinQuery],
        request=BINARY_REQUEST,
        responses=serializers.StdinResultSerializer,
    )
    @action(["put"], detail=True, url_path="/stdin")
    def put_stdin(self, request: Request, id: str) -> DeferredResponse:
        """Stream the body to a run that was made with `keep_stdin_open`, as fast as its command reads."""
        run, close, actor = (
            self.get_object(),
            self.parse_query(serializers.StdinQuery)["close"],
            self.scope.actor,
        )
        body, key = cast(ASGIRequest, request).scope["body"], request.headers.get(idempotency.HEADER, "")

        async def respond() -> HttpResponseBase:
            return JsonResponse({"bytes": await stdin.write(run, body, close=close, key=key, actor=actor)})

        return DeferredResponse(respond)

    @output_schema
    @action(["get"], detail=True, url_path="/stdout")
    def stdout(self, request: Request, id: str) -> HttpResponseBase:
        """Download the run's standard output, as raw bytes."""
        return self._send_output("stdout")

    @output_schema
    @action(["get"], detail=True, url_path="/stderr")
    def stderr(self, request: Request, id: str) -> HttpResponseBase:
        """Download the run's standard error, as raw bytes."""
        return self._send_output("stderr")

    def _send_output(self, name: str) -> HttpResponseBase:
        """Stream stdout or stderr from `?offset`: what is stored, or with `?follow`, until the run ends."""
        stream, query = Stream(self.get_object(), name), self.parse_query(serializers.OutputQuery)
        if query["follow"]:
            return stream_bytes(_follow_output(stream, query["offset"]))
        size = max(stream.size - query["offset"], 0)
        return stream_bytes(_read_stored(stream, query["offset"]), {"Content-Length": size})


async def _read_stored(stream: Stream, offset: int) -> AsyncIterator[bytes]:
    """Yield the stream's bytes from `offset` to its size as last loaded."""
    while data := await in_thread(readers, stream.read, offset):
        offset += len(data)
        yield data


async def _follow_output(stream: Stream, offset: int) -> AsyncIterator[bytes]:
    """Yield the stream's bytes from `offset` as they are stored, until the run has ended."""
    async for _ in notifier.changes(stream.run.output_subject):
        await in_thread(readers, stream.refresh)
        async for data in _read_stored(stream, offset):
            offset += len(data)
            yield data
        if not stream.run.is_transitional:
            return
